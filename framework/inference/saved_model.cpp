#include "rhea/framework/inference/saved_model.h"

#include <ATen/ATen.h>

#include "rhea/framework/inference/data_checks.h"
#include "rhea/framework/inference/evaluation.h"
#include "rhea/framework/inference/trained_model.h"
#include "rhea/framework/job/step.h"
#include "rhea/framework/runtime/torch_settings.h"
#include "rhea/kernels/common/slow_path.h"

namespace rhea {
namespace {

/// A running job may save a new step while the ranks look, so they look again until they have the same one.
SavedWeights same_on_all_ranks(const Options& options, World& world) {
  constexpr int kLooks = 10;
  for (int look = 1;; ++look) {
    std::unique_ptr<SavedWeights> weights;
    world.agree([&] { weights = std::make_unique<SavedWeights>(options); });
    const std::string step = weights->path.filename();
    const auto are_same = [](const Strings& all) { return str(std::ranges::min(all) == std::ranges::max(all)); };
    if (look == kLooks) world.require_same("checkpoints", step);
    if (world.decide(step, are_same) == "1") return std::move(*weights);
  }
}

}  // namespace

EvaluationResults evaluate_saved_model(Options options, World& world, const std::shared_ptr<Logger>& logger) {
  ParallelDims dims(options.parallelism, world.launch().world_size, world.launch().rank);
  const at::Device device = choose_device(options.job.device, world.launch().local_rank);
  const c10::DeviceGuard guard(device);
  const CompileScope compiling(options.compile.backend(logger));
  kernels::SlowPathLog slow_paths([&](const std::string& message) { logger->warn(message); });
  const kernels::SlowPathLog::Scope reporting(slow_paths);
  const DeterministicAlgorithms deterministic(options.debug.deterministic);
  world.join(options.comm, device, *logger);
  SavedWeights weights = same_on_all_ranks(options, world);
  options.model = weights.model;

  // Training's batch only says how much validation.steps is, and need not fit this mesh.
  TrainingOptions& training = options.training;
  const int64_t global = std::exchange(training.global_batch_size, -1);
  const int64_t samples_per_step = global > 0 ? global : training.local_batch_size * dims.batch.size();
  training.batch_size_ramp = {};
  options.optimizer.qk_clip = {};

  dims.connect([&](const Mesh& mesh) { return world.communicator(mesh, device); });
  Context context = options.training_context(dims, device, training.compute_dtype(device.is_cuda()));
  weights.prepare(context);
  context.training_length = weights.training.seq_len;
  const int64_t enough_micro_batches = int64_t{4} * dims.pp.size();  // For a training schedule, which is never run.
  const Partition partition(options.model, options.parallelism.pipeline, {}, context, enough_micro_batches);
  context.placements = partition.placements();
  const std::unique_ptr<Model> model = options.model.build(context);
  Pipeline pipeline(*model, partition, options.stage_options());

  const int64_t vocab_size = model->head().vocab_size();
  const Evaluation evaluation(options.validation, {options.validation_pass(dims), samples_per_step, vocab_size,
                                                   options.data_seed(), options.model.hf_assets_path});
  world.on_rank_0([&] { check_data({}, &evaluation, options, vocab_size, *logger); });
  world.agree([&] { weights.load_into(*model); });
  weights.confirm(*model);
  logger->info("Weights: from ", weights.path.string());

  training.documents.are_marked = evaluation.marks_documents();
  const ForwardPasses passes{context, pipeline, training.documents, options.parallelism.pipeline.microbatch_size};
  return evaluation.run({.context = context,
                         .loss = std::bind_front(&ForwardPasses::loss, &passes),
                         .scores = std::bind_front(&ForwardPasses::scores, &passes),
                         .read = [](const std::function<void()>& reading) {
                           reading();
                           return true;
                         }});
}

}  // namespace rhea
