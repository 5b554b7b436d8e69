// The command `generate`. It reads and writes token ids, text through the model's tokenizer, or text as bytes.
#include <iostream>

#include "commands.h"
#include "rhea/framework/base/json.h"
#include "rhea/framework/base/plugin.h"
#include "rhea/framework/checkpoint/safetensors.h"
#include "rhea/framework/inference/trained_model.h"

namespace rhea::cli {
namespace {

constexpr int kBytes = 256;  ///< The ids that a model without a tokenizer may draw for a text.

struct Prompt {
  Shape ids;

  /// Prints what the model goes on with.
  std::function<void(const TrainedModel&, const Shape& ids, const SamplingOptions&)> go_on;
};

Prompt prompt_of_ids(const Strings& words) {
  Shape ids;
  std::string text = join(words, " ");
  std::ranges::replace(text, ',', ' ');
  std::istringstream stream(text);
  for (int64_t id = 0; stream >> std::ws && !stream.eof(); ids.push_back(id)) {
    if (!(stream >> id)) throw InputError("--ids must be token ids, such as 1,2,3, but is ", quote(join(words, " ")));
  }
  return {ids, [](const TrainedModel& model, const Shape& start, const SamplingOptions& sampling) {
            std::string comma;
            model.generate(start, sampling, model.vocab_size(),
                           [&](int64_t id) { std::cout << std::exchange(comma, ",") << id << std::flush; });
          }};
}

Prompt prompt_of_bytes(const std::string& text) {
  Shape ids;
  for (const char byte : text) ids.push_back(static_cast<uint8_t>(byte));
  return {ids, [text](const TrainedModel& model, const Shape& start, const SamplingOptions& sampling) {
            std::string lead = text;
            model.generate(start, sampling, kBytes, [&](int64_t id) {
              std::cout << std::exchange(lead, "") << static_cast<char>(id) << std::flush;
            });
          }};
}

/// A character may take several tokens, so the text is printed when it is complete.
Prompt prompt_of_text(const std::string& text, const fs::path& tokenizer) {
  if (tokenizer.empty()) return prompt_of_bytes(text);
  const auto& python = python_hooks();
  if (!python)
    throw InputError(needs_python("--prompt for a model with a tokenizer"), " Or give token ids with --ids.");
  return {python->encode(tokenizer, text),
          [decode = python->decode, tokenizer](const TrainedModel& model, Shape ids, const SamplingOptions& sampling) {
            model.generate(ids, sampling, model.vocab_size(), [&](int64_t id) { ids.push_back(id); });
            std::cout << decode(tokenizer, ids);
          }};
}

/// Each line of the file is JSON: a text, or a list of ids. What follows it is printed in the same form.
void continue_lines(const fs::path& file, const fs::path& tokenizer, const TrainedModel& model,
                    const SamplingOptions& sampling) {
  std::vector<Shape> prompts;
  std::vector<bool> is_text;
  for (int number = 1; const std::string& line : split(read_text(file, INT32_MAX), '\n')) {
    const Json value = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    const bool has_ids = value.is_array() && std::ranges::all_of(value, std::mem_fn(&Json::is_number_integer));
    if (has_ids || value.is_string()) {
      prompts.push_back(has_ids ? value.get<Shape>() : prompt_of_text(value, tokenizer).ids);
      is_text.push_back(!has_ids);
    } else if (line.find_first_not_of(" \t\r") != std::string::npos) {
      throw InputError(file.string(), ":", number, ": a prompt must be a JSON string or a list of ids");
    }
    ++number;
  }
  const bool is_bytes = tokenizer.empty() && std::ranges::count(is_text, true) > 0;
  std::vector<Shape> results(prompts.size());
  model.generate(prompts, sampling, is_bytes ? kBytes : model.vocab_size(),
                 [&](size_t i, int64_t id) { results[i].push_back(id); });
  const auto& python = python_hooks();
  for (size_t i = 0; i < results.size(); ++i) {
    const Shape& ids = results[i];
    const Json line = !is_text[i]           ? Json(ids)
                      : is_bytes || !python ? Json(std::string(ids.begin(), ids.end()))
                                            : Json(python->decode(tokenizer, ids));
    std::cout << line.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) << '\n';
  }
}

}  // namespace

void generate(Config config) {
  std::string text = "\n";
  Strings words;
  std::string logits_file, prompts_file;
  SamplingOptions sampling;
  bool has_own_stop = false;
  take_arguments(config, [&](Schema& s) {
    s.field("prompt", text, "Text, for the model's tokenizer; without one, its bytes");
    s.field("ids", words, "Token ids");
    s.require(words.empty() || !s.is_set("prompt"), "ids", "cannot be combined with --prompt");
    s.field("logits", logits_file, "A new safetensors file for the prompt's logits");
    s.field("prompts", prompts_file,
            "A file of prompts to take together, each a line of JSON: a text or a list of ids");
    s.require(prompts_file.empty() || (words.empty() && !s.is_set("prompt") && logits_file.empty()), "prompts",
              "cannot be combined with --prompt, --ids or --logits");
    sampling.describe(s);
    has_own_stop = s.is_set("stop");
  });
  if (fs::exists(logits_file)) throw InputError("--logits ", quote(logits_file), " exists already");
  const Options options = options_without_optimizer(config);
  const fs::path tokenizer = words.empty() ? SavedWeights(options).tokenizer_folder() : "";
  const Prompt prompt = words.empty() && prompts_file.empty() ? prompt_of_text(text, tokenizer) : prompt_of_ids(words);

  const TrainedModel model(options);
  if (!logits_file.empty()) {
    const Tensor logits = model.logits(prompt.ids);
    write_safetensors(logits_file, {{"logits", type_of(at::kFloat, logits.sizes().vec())}},
                      [&](size_t /*index*/) -> const Tensor& { return logits; });
    return;
  }
  if (!has_own_stop) sampling.stop = model.end_ids();
  if (!model.cache_obstacle().empty())
    std::cerr << "This model samples slowly, without a key/value cache: " << model.cache_obstacle() << '\n';
  if (!prompts_file.empty()) return continue_lines(prompts_file, tokenizer, model, sampling);
  prompt.go_on(model, prompt.ids, sampling);
  std::cout << '\n';
}

}  // namespace rhea::cli
