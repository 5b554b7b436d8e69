// The commands `export` and `eval`, which read a checkpoint.
#include <iostream>

#include "commands.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/inference/evaluation.h"
#include "rhea/framework/inference/saved_model.h"
#include "rhea/framework/inference/trained_model.h"
#include "rhea/framework/train/checkpoints.h"

namespace rhea::cli {

Options options_without_optimizer(Config config) {
  config.take("optimizer");
  return Options(config);
}

void export_model(Config config) {
  std::string output;
  ExportOptions how;
  Shape other_steps;
  take_arguments(config, [&](Schema& s) {
    s.path("output", output, "A new folder");
    s.field("average_with", other_steps, "Other saved steps, with which the weights are averaged").at_least(0);
    s.field("evaluated", how.takes_evaluated, "Take the weights that validation sees, where they are not training's");
    s.field("adapter", how.as_adapter, "Write LoRA's adapters as peft does, and do not merge them into their base");
    s.field("max_file_bytes", how.most_bytes_per_file, "Of one weight file").at_least(1);
  });
  const Options options = options_without_optimizer(config);
  std::optional<CheckpointReader> checkpoint = find_checkpoint(options);
  if (!checkpoint) throw InputError("there is no checkpoint in ", options.checkpoint_folder(), " to export");
  const CheckpointFolder beside(checkpoint->folder().parent_path());
  for (const int64_t step : std::set(other_steps.begin(), other_steps.end())) {
    if (!fs::exists(beside.of_step(step)))
      throw InputError("--average_with has ", step, ", but there is no ", beside.of_step(step).string());
    if (step != checkpoint->manifest().progress.step) how.averaged_with.push_back(beside.of_step(step));
  }
  how.dtype = options.checkpoint.export_dtype;
  how.assets = options.model.hf_assets_path;
  how.base_path = options.lora.base_path;
  how.may_run_code = options.trusts_remote_code();
  if (output.size() > 1 && output.ends_with('/')) output.pop_back();
  if (output.empty()) {
    std::cout << export_to_run_folder(*checkpoint, options.job.dump_folder, how) << '\n';
  } else if (fs::exists(output) && !(fs::is_directory(output) && fs::is_empty(output))) {
    throw InputError("--output ", quote(output), " exists already");
  } else {
    std::cout << export_hf(*checkpoint, output, how) << '\n';
  }
}

void evaluate(Config config) {
  std::string output;
  take_arguments(config, [&](Schema& s) { s.path("output", output, "A new JSON file"); });
  if (fs::exists(output)) throw InputError("--output ", quote(output), " exists already");
  const Options options = options_without_optimizer(config.set("validation.enable", "true"));
  World world;
  const bool speaks = world.launch().rank == 0;
  const EvaluationResults results =
      evaluate_saved_model(options, world, speaks ? console_logger() : std::make_shared<Logger>());
  if (!speaks) return;
  for (const std::string& line : evaluation_lines(results.metrics)) std::cout << line << '\n';
  if (output.empty()) return;
  const Json json{{"metrics", std::map(results.metrics.begin(), results.metrics.end())},
                  {"log_likelihoods", results.log_likelihoods}};
  replace_file(output, json.dump(1, ' ', false, Json::error_handler_t::replace) + '\n');
}

}  // namespace rhea::cli
