#include "rhea/framework/train/introduction.h"

#include "rhea/framework/hugging_face/converter.h"

namespace rhea {

void introduce_run(Logger& logger, const Options& options, const Plan& plan, const DeviceInfo& device,
                   at::ScalarType dtype, const DataSource& data) {
  const BatchPlan& batch = plan.batch;
  if (!options.job.description.empty()) logger.info(options.job.description);
  if (options.job.print_config) logger.info("Config:\n", options.resolved);
  for (const std::string& note : options.notes) logger.info("Config: ", note);
  for (const Strings& sentences : {model_registry().replacements(), optimizer_registry().replacements(),
                                   compile_backends().replacements(), hf_converters().replacements()}) {
    for (const std::string& sentence : sentences) logger.warn(sentence);
  }
  logger.info("Device: ", device.name, ", ", c10::getDtypeNames(dtype).first, "; ", plan.dims.to_string());
  logger.info("Model: ", options.model.name, ", ", with_commas(plan.parameters), " parameters");
  for (const std::string& group : plan.grouping) logger.info("Optimizer: ", group);
  logger.info("Data: ", data.summary(), "; ", plan.samples_per_step(), " sequences of ", batch.length, " in a step",
              batch.micro_batches > 1 && !plan.pipeline ? str(", in ", batch.micro_batches, " passes") : "");
  if (plan.pipeline) {
    Strings layers;
    for (const Plan::Pipeline::Rank& rank : plan.pipeline->ranks) layers.push_back(rank.layers);
    logger.info("Pipeline: ", plan.pipeline->summary, "; the ranks run the layers ", join(layers, " | "));
  }
  if (options.optimizer.ema.horizon && options.optimizer.ema.start_step > options.training.steps)
    logger.warn("the weights are never averaged, because optimizer.ema.start_step is beyond training.steps");
  if (plan.dims.ep.size() > 1 && !plan.has_experts)
    logger.warn("parallelism.expert_parallel_degree has no effect, because this model has no experts");
}

}  // namespace rhea
