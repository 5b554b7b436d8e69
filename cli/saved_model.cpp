// The commands that read a checkpoint.
#include <iostream>

#include "commands.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/train/checkpoints.h"
#include "rhea/framework/train/evaluation/evaluation.h"
#include "rhea/framework/train/evaluation/saved_model.h"
#include "rhea/framework/train/trained_model.h"

namespace rhea::cli {
namespace {

Shape parse_ids(const Strings& words) {
  Shape ids;
  std::string text = join(words, " ");
  std::ranges::replace(text, ',', ' ');
  std::istringstream stream(text);
  for (int64_t id = 0; stream >> std::ws && !stream.eof(); ids.push_back(id)) {
    if (!(stream >> id)) throw InputError("--ids must be token ids, such as 1,2,3, but is ", quote(join(words, " ")));
  }
  return ids;
}

}  // namespace

void export_model(Config config) {
  std::string output;
  ExportOptions how;
  Shape other_steps;
  take_arguments(config, [&](Schema& s) {
    s.path("output", output, "A new folder");
    s.field("average_with", other_steps, "Other saved steps, with which the weights are averaged").at_least(0);
    s.field("evaluated", how.takes_evaluated, "Take the weights that validation sees, where they are not training's");
    s.field("max_file_bytes", how.most_bytes_per_file, "Of one weight file").at_least(1);
  });
  const Options options(config);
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
  const Options options(config.set("validation.enable", "true"));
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

void generate(Config config) {
  constexpr int kBytes = 256;
  std::string prompt = "\n";
  Strings words;
  std::string logits_file;
  SamplingOptions sampling;
  bool has_own_stop = false;
  take_arguments(config, [&](Schema& s) {
    s.field("prompt", prompt, "Text, for a model that was trained on bytes");
    s.field("ids", words, "Token ids");
    s.require(words.empty() || !s.is_set("prompt"), "ids", "cannot be combined with --prompt");
    s.field("logits", logits_file, "A new safetensors file for the prompt's logits");
    sampling.describe(s);
    has_own_stop = s.is_set("stop");
  });
  if (fs::exists(logits_file)) throw InputError("--logits ", quote(logits_file), " exists already");
  const bool is_text = words.empty();
  Shape ids = parse_ids(words);
  for (const char byte : is_text ? prompt : "") ids.push_back(static_cast<uint8_t>(byte));

  const Options options(config);
  if (is_text && fs::exists(fs::path(options.model.hf_assets_path) / "tokenizer.json") &&
      !options.model.hf_assets_path.empty())
    throw InputError("this model has a tokenizer, and --prompt feeds it bytes. Give it token ids with --ids.");
  const TrainedModel model(options);
  if (!logits_file.empty()) {
    const Tensor logits = model.logits(ids);
    write_safetensors(logits_file, {{"logits", type_of(at::kFloat, logits.sizes().vec())}},
                      [&](size_t /*index*/) -> const Tensor& { return logits; });
    return;
  }
  if (!has_own_stop) sampling.stop = model.end_ids();
  if (!model.cache_obstacle().empty())
    std::cerr << "This model samples slowly, without a key/value cache: " << model.cache_obstacle() << '\n';
  std::string lead = is_text ? prompt : "";
  model.generate(ids, sampling, is_text ? kBytes : model.vocab_size(), [&](int64_t id) {
    std::cout << std::exchange(lead, is_text ? "" : ",") << (is_text ? std::string(1, static_cast<char>(id)) : str(id))
              << std::flush;
  });
  std::cout << '\n';
}

}  // namespace rhea::cli
