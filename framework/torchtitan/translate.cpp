#include "rhea/framework/torchtitan/translate.h"

#include <algorithm>
#include <map>

#include "rhea/framework/base/plugin.h"
#include "rhea/framework/config/convert.h"
#include "rhea/framework/data/file_search.h"
#include "rhea/framework/torchtitan/keys.h"

namespace rhea::torchtitan {
namespace {

namespace fs = std::filesystem;
using Kind = Value::Kind;

constexpr const char* kDefaults = R"(
model: {name: llama3, flavor: debugmodel}
training: {dataset: c4_test}
metrics: {log_freq: 10}
checkpoint: {last_save_model_only: true}
activation_checkpoint: {mode: selective}
validation: {dataset: c4_validation, local_batch_size: 8, seq_len: 2048})";

/// Whether it asks for anything.
bool is_in_use(const Value& value) {
  if (bool flag = false; detail::convert(value, flag)) return flag;
  return !detail::items_of(value).empty() && !detail::is_unset(value) && value.text != "default";
}

/// A list may also be one text with commas.
Strings words_of(const Value& value) {
  Strings words;
  for (const Value& item : detail::items_of(value)) std::ranges::copy(split(item.text, ','), std::back_inserter(words));
  return words;
}

std::string for_a_shell(const std::string& word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

/// Whether these paths lead to files in which `datasets` keeps text, and to none of tokens.
bool holds_records(const Value& paths) {
  Strings suffixes;
  for (const Value& path : paths.kind == Kind::kList ? paths.items : std::vector{paths}) {
    try {
      const std::string pattern = fs::is_directory(path.text) ? path.text + "/**" : path.text;
      for (const fs::path& file : expand_paths({pattern})) suffixes.push_back(lowercase(file.extension().string()));
    } catch (const std::runtime_error&) {  // The files may not have been downloaded yet.
      suffixes.push_back(lowercase(fs::path(path.text).extension().string()));
    }
  }
  const auto has_any = [&](const Strings& kinds) {
    return std::ranges::find_first_of(suffixes, kinds) != suffixes.end();
  };
  return has_any({".json", ".jsonl", ".gz", ".zst", ".parquet", ".arrow", ".csv"}) && !has_any({".bin", ".npy", ".ds"});
}

/// Adds the keys that `given` lacks, at any depth.
void add_missing(Value& given, const Value& defaults) {
  if (given.kind == Kind::kNull && !given.is_override) given.kind = Kind::kMap;
  for (const Value& item : given.kind == Kind::kMap ? defaults.items : std::vector<Value>()) {
    if (Value* own = given.find(item.key); own == nullptr) {
      given.items.push_back(item);
    } else if (item.kind == Kind::kMap) {
      add_missing(*own, item);
    }
  }
}

class Translator {
 public:
  Translator(const Config& config, const Ownership& owns)
      : is_toml_(config.is_torchtitans()), owns_(owns), result_{config.root()} {}

  Translation run() && {
    if (is_toml_) add_missing(result_.config, parse_yaml(kDefaults, "torchtitan's defaults"));
    if (const auto old = take("model.tokenizer_path"); old && is_in_use(*old)) put("model.hf_assets_path", old->text);
    choose_flavor();
    choose_float8();
    rename_values();
    for (const char* section : {"training", "validation"}) find_data(section);
    for (const auto& [key, advice] : missing_features()) {
      if (const auto value = take(key); value && is_in_use(*value))
        refuse(*value, key, " is not a feature of rhea. ", advice);
    }
    for (const auto& [keys, reason] : inert_keys()) {
      Strings found;
      for (const std::string& key : keys) {
        if (const auto value = take(key); value && is_in_use(*value)) found.push_back(key);
      }
      if (!found.empty()) note(join(found), found.size() == 1 ? " has" : " have", " no effect: ", reason);
    }
    return std::move(result_);
  }

 private:
  template <class... Words>
  void note(const Words&... words) {
    result_.notes.push_back(str(words...));
  }

  template <class... Words>
  void refuse(const Value& where, const Words&... words) {
    result_.errors.push_back(str(where.origin, ": ", words...));
  }

  Value* find(const std::string& key) {
    Value* node = &result_.config;
    for (const std::string& part : split(key, '.')) node = node == nullptr ? nullptr : node->find(part);
    return node;
  }

  std::string text_of(const std::string& key) { return find(key) == nullptr ? "" : find(key)->text; }

  /// Removes it, and any section that this empties.
  std::optional<Value> take(const std::string& key) {
    if (find(key) == nullptr || owns_(key)) return std::nullopt;
    Value value = *find(key);
    const size_t dot = key.rfind('.');
    Value& section = dot == std::string::npos ? result_.config : *find(key.substr(0, dot));
    std::erase_if(section.items, [&](const Value& item) { return item.key == value.key; });
    if (section.items.empty() && dot != std::string::npos) take(key.substr(0, dot));
    return value;
  }

  void put(const std::string& key, const std::string& text) {
    const Strings parts = split(key, '.');
    add_missing(result_.config, parse_yaml(str("{", parts[0], ": {", parts[1], ": ''}}"), "torchtitan's " + key));
    if (Value* value = find(key))
      *value = {.kind = Kind::kScalar, .key = parts[1], .text = text, .origin = value->origin};
  }

  void choose_flavor() {
    const Value* imports = find("checkpoint.initial_load_in_hf");
    int64_t seq_len = 2048;
    if (const Value* given = find("training.seq_len")) detail::convert(*given, seq_len);
    const std::string model = find("model.name") != nullptr ? text_of("model.name") : "llama3";
    const std::string name = text_of("model.flavor");
    const std::optional<Flavor> flavor = find_flavor(model, name, seq_len);
    if (!flavor || (flavor->is_also_rheas && !is_toml_) || owns_("model.flavor") ||
        (imports != nullptr && is_in_use(*imports)))
      return;
    Strings changes;
    for (const Value& item : flavor->model.items) {
      if (item.key == "name" || item.key == "flavor") put("model." + item.key, item.text);
      if (item.key != "flavor")
        changes.push_back(
            item.key + (item.items.empty() ? " " + item.text : str(".", item.items[0].key, " ", item.items[0].text)));
    }
    add_missing(*find("model"), flavor->model);
    if (!changes.empty())
      note("torchtitan's flavor ", name, " is rhea's ", text_of("model.flavor"), " with ", join(changes));
    if (flavor->attends_within_documents && find("training.document_separator") == nullptr) {
      result_.needs.push_back(str("In torchtitan's flavor ", name, ", attention stays within documents. Set ",
                                  "training.document_separator to the eos_token_id in the data's .tokenizer.json."));
    }
  }

  void choose_float8() {
    const std::optional<Value> converters = take("model.converters");
    for (const std::string& name : converters ? words_of(*converters) : Strings()) {
      if (name != "quantize.linear.float8") {
        refuse(converters.value_or(Value()), "model.converters has ", quote(name),
               ", but rhea has only quantize.linear.float8");
        continue;
      }
      put("training.float8", "true");
      if (const auto recipe = take(name + ".recipe_name"); recipe && recipe->text != "tensorwise")
        refuse(*recipe, name, ".recipe_name must be tensorwise, but is ", quote(recipe->text));
      const Value filter = take(name + ".filter_fqns").value_or(Value());
      for (const std::string& word : words_of(filter)) {
        if (word != "output" && word != "router.gate" && word != "auto_filter_small_kn")
          refuse(filter, name, ".filter_fqns has ", quote(word),
                 ", but only the head and the routers can stay out of FP8");
      }
      note(name,
           " is training.float8: E4M3 with one scale for a tensor, in all experts and linear layers but the head and "
           "the routers");
    }
  }

  /// Values that rhea lacks, for keys that it has.
  void rename_values() {
    struct StandIn {
      std::string key, theirs, ours;
    };
    const std::string schedule = "parallelism.pipeline_parallel_schedule";
    for (const auto& [key, theirs, ours] : std::vector<StandIn>{{schedule, "gpipe", "1F1B"},
                                                                {schedule, "loopedbfs", "Interleaved1F1B"},
                                                                {schedule, "interleavedzerobubble", "Interleaved1F1B"},
                                                                {schedule, "dualpipev", "ZBVZeroBubble"},
                                                                {"activation_checkpoint.mode", "memory_budget", "auto"},
                                                                {"compile.backend", "inductor", "auto"},
                                                                {"compile.backend", "aot_eager", "auto"}}) {
      if (lowercase(text_of(key)) != theirs || owns_(key)) continue;
      note(key, " is ", ours, " in place of ", text_of(key), ", which rhea lacks. The result is the same.");
      put(key, ours);
    }
    if (lowercase(text_of("optimizer.name")) != "adam" || owns_("optimizer.name")) return;
    double decay = 1;
    if (const Value* given = find("optimizer.weight_decay")) detail::convert(*given, decay);
    if (decay != 0)
      refuse(*find("optimizer.name"),
             "optimizer.name Adam adds the weight decay to the gradient, which rhea cannot. Use AdamW, or set "
             "optimizer.weight_decay to 0.");
    put("optimizer.name", "adamw");
  }

  /// torchtitan names a data set of raw text, and tokenizes it as it trains.
  void find_data(const std::string& section) {
    const std::string name = lowercase(text_of(section + ".dataset"));
    if (name.empty() || name == "files" || name == "random" || (!is_toml_ && !name.starts_with("c4"))) return;
    take(section + ".dataset");
    const Value* enabled = find("validation.enable");
    if (section == "validation" && (enabled == nullptr || !is_in_use(*enabled))) return;
    if (section == "validation" && !text_of("validation.steps").empty() && text_of("validation.steps") != "-1")
      note("validation.steps counts training's global batches, so that the result is the same on any mesh");
    const Value* given = find(section + ".dataset_path");
    const bool has_path = given != nullptr && is_in_use(*given);
    if (has_path && !holds_records(*given)) return;

    const std::string text = has_path && given->kind != Kind::kList ? given->text
                             : name == "c4_test"                    ? "tests/assets/c4_test"
                                                                    : "FOLDER";
    const std::string tokenizer =
        find("model.hf_assets_path") != nullptr ? text_of("model.hf_assets_path") : "tests/assets/tokenizer";
    const std::string output = "data/" + name;
    result_.needs.push_back(str(section, ".dataset ", name, " is raw text, and rhea reads tokens. ",
                                text == "FOLDER" ? "Download its files to a FOLDER, and run" : "Run", "\n  ",
                                prepare_command(), " ", for_a_shell(text), " --tokenizer ", for_a_shell(tokenizer),
                                " --output ", for_a_shell(output), "\nThen add ", "--", section,
                                ".dataset_path=", for_a_shell(output + "/train"), "."));
    take(section + ".dataset_path");
    if (section == "validation") put("validation.enable", "false");
  }

  bool is_toml_;
  const Ownership& owns_;
  Translation result_;
};

}  // namespace

Translation translate(const Config& config, const Ownership& plugin_owns) {
  return Translator(config, plugin_owns).run();
}

}  // namespace rhea::torchtitan
