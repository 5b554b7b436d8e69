#include "rhea/framework/hugging_face/peft.h"

#include <ATen/ATen.h>

#include <regex>
#include <set>

#include "rhea/framework/checkpoint/safetensors.h"
#include "rhea/framework/nn/matmul/lora.h"

namespace rhea {
namespace {

constexpr const char *kConfig = "adapter_config.json", *kWeights = "adapter_model.safetensors";
constexpr const char* kBaseRecord = "rhea_base.json";
constexpr std::string_view kPrefix = "base_model.model.";

/// transformers' name of a matrix that is the whole weight of one nn.Linear there.
std::optional<std::string> their_linear(const Parameter& parameter, const HfConverter& converter) {
  const Shape& shape = parameter.layout().global_shape();
  if (parameter.is_adapter || parameter.role != Role::kMatrix || shape.size() != 2) return std::nullopt;
  const auto counterparts = converter.counterparts(parameter.name, shape[0]);
  if (counterparts.size() != 1 || counterparts[0].index || !counterparts[0].name.ends_with(".weight"))
    return std::nullopt;
  return counterparts[0].name;
}

/// A and B of one matrix, and its name in transformers if peft can adapt it.
struct Pair {
  const Parameter *base, *a, *b;
  std::optional<std::string> theirs;
};

std::vector<Pair> pairs_of(const Module& model, const HfConverter& converter) {
  std::map<std::string, const Parameter*> named;
  for (const Parameter* parameter : model.parameters()) named[parameter->name] = parameter;
  std::vector<Pair> pairs;
  for (Weight* weight : model.weights()) {
    for (const Parameter& base : weight->parameters()) {
      const auto [a, b] = adapter_names(base.name);
      if (weight->adapter() == nullptr || !named.contains(a)) continue;
      pairs.push_back(
          {&base, named[a], named[b], weight->adapter()->is_in_linear ? their_linear(base, converter) : std::nullopt});
    }
  }
  return pairs;
}

std::string advice_on_joined(const std::string& model_name) {
  if (model_name == kAnyFamily) return "";
  return str(" Nor does a matrix that is several in rhea's own model; for those, set model.name: ", kAnyFamily, ".");
}

/// From the names that the converter uses to those in the file. An adapter may have been made on a model with images,
/// of which `model` is only the text model.
std::map<std::string, std::string> stored_names(const SafetensorsReader& file, const HfConverter& converter,
                                                const Module& model) {
  constexpr std::string_view kInner = "language_model.";
  const bool is_text_model = join(tensor_names(model)).find(kInner) == std::string::npos;
  std::map<std::string, std::string> names;
  for (const auto& [stored, entry] : file.entries()) {
    std::string bare = stored.substr(stored.starts_with(kPrefix) ? kPrefix.size() : 0);
    if (const size_t place = bare.find(kInner); is_text_model && place != std::string::npos)
      bare.erase(place, kInner.size());
    names[converter.usual_name(bare).value_or(bare)] = stored;
  }
  return names;
}

void require_plain_lora(const Json& config) {
  const auto refuse = [&](const char* key) {
    throw InputError("its ", key, " is ", config.value(key, Json()).dump(),
                     ", and rhea reads only plain LoRA on nn.Linears. ",
                     "Merge it with peft, and start from that model.");
  };
  if (config.value("peft_type", Json()) != "LORA") refuse("peft_type");
  for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "lora_bias", "bias", "fan_in_fan_out",
                          "modules_to_save", "rank_pattern", "alpha_pattern", "layer_replication", "target_parameters",
                          "trainable_token_indices", "alora_invocation_tokens", "arrow_config"}) {
    if (const Json value = config.value(key, Json()); !value.empty() && value != false && value != "none") refuse(key);
  }
  // The other ways to start change the base too.
  const Json start = config.value("init_lora_weights", Json(true));
  if (!start.is_boolean() && start != "gaussian" && start != "eva" && start != "orthogonal")
    refuse("init_lora_weights");
}

/// peft's folder has no place for the model's options, so it always stands for the base's own.
void require_options_of_base(const Value& options, const std::string& base) {
  ModelOptions model;
  const Value imported = hf_model_options(base, options.at("name").text);
  const auto describe = [&](Schema& s) {
    s.inherit(imported);
    model.describe(s);
  };
  const Schema own = Schema::read({}, describe);
  for (const Difference& change : differences(own.resolved(), options)) {
    if (std::regex_search(change.key, std::regex("drop|^flavor$|^hf_assets_path$|^trust_remote_code$|^config$")))
      continue;
    throw InputError("the run has changed its base (model.", change.to_string(), "), and peft's folder cannot say so. ",
                     "Export without --adapter, which merges the adapters.");
  }
}

/// A folder in the Hub's local cache becomes OWNER/MODEL, which serves on any machine.
std::string portable_name(const std::string& folder) {
  std::smatch match;
  const bool is_cached = std::regex_search(folder, match, std::regex("/models--([^/]+?)--([^/]+)/snapshots/[^/]+$"));
  return is_cached ? str(match.str(1), "/", match.str(2)) : folder;
}

}  // namespace

bool is_peft_folder(const fs::path& folder) { return fs::exists(folder / kConfig); }

std::string peft_base(const fs::path& folder) {
  if (HfWeights::are_in(folder, read_json_object(folder / "config.json"))) return folder;
  const Json base = read_json_object(folder / kConfig).value("base_model_name_or_path", Json());
  return base.is_string() ? base.get<std::string>() : "";
}

Manifest::Base peft_base_record(const fs::path& folder, const std::string& model_name, const std::string& base) {
  Manifest::Base record{.path = base, .in_hf = true};
  naming_source(folder / kBaseRecord, [&] {  // A fingerprint depends on the parameters' names.
    if (const Json saved = read_json_object(folder / kBaseRecord); saved.value("model", Json()) == model_name)
      record.fingerprint = to_count(saved.at("fingerprint"), "fingerprint");
  });
  return record;
}

// The pattern names each kind of matrix that the file has, and its layers unless it has them all.
Value peft_options(const fs::path& folder, const std::string& base, const ModelOptions& model, int64_t max_length) {
  Json options = naming_source(folder / kConfig, [&] {
    const Json config = read_json_file(folder / kConfig);
    require_plain_lora(config);
    const int64_t rank = to_count(config.at("r"), "r");
    const double stretch = config.value("use_rslora", Json()) == true ? std::sqrt(static_cast<double>(rank)) : 1;
    return Json{{"rank", rank}, {"alpha", config.at("lora_alpha").get<double>() * stretch}, {"base_path", base}};
  });
  const auto converter = hf_converter_for(model.name);
  const Context context{.device = at::kMeta, .max_length = max_length};
  const std::unique_ptr<Model> outline = model.build(context);
  const auto stored = stored_names(SafetensorsReader(folder / kWeights), *converter, *outline);
  const std::regex dot(R"(\.)"), number(R"(\b\d+\b)");
  std::map<std::string, std::set<std::string>> layers_of_kind;
  std::set<std::string> incomplete;
  for (const Parameter* parameter : outline->parameters()) {
    const std::optional<std::string> theirs = their_linear(*parameter, *converter);
    const std::string kind = std::regex_replace(std::regex_replace(parameter->name, dot, R"(\.)"), number, R"(\d+)");
    if (std::smatch layer; theirs && stored.contains(adapter_names(*theirs).first)) {
      layers_of_kind[kind].insert(std::regex_search(parameter->name, layer, number) ? layer.str() : "");
    } else {
      incomplete.insert(kind);
    }
  }
  Strings kinds;
  for (const auto& [kind, layers] : layers_of_kind) {
    const std::string some = str("(", join(Strings(layers.begin(), layers.end()), "|"), ")");
    kinds.push_back(kind);
    if (incomplete.contains(kind)) kinds.back().replace(kind.find(R"(\d+)"), 3, some);
  }
  if (kinds.empty())
    throw InputError((folder / kWeights).string(), " adapts no linear layer of the model in ", base,
                     ". The head and the embedding take no adapter.", advice_on_joined(model.name));
  options["pattern"] = str("^(", join(kinds, "|"), ")$");
  return parse_yaml(options.dump(), folder / kConfig);
}

ImportNotes load_hf_or_peft(const fs::path& folder, const std::string& model_name, const Module& model) {
  if (!is_peft_folder(folder)) return load_hf_weights(folder, model_name, model);
  ImportNotes notes = load_hf_weights(model.context().tuning.lora.base_path, model_name, model);
  const auto converter = hf_converter_for(model_name);
  const SafetensorsReader file(folder / kWeights);
  auto left = stored_names(file, *converter, model);
  const auto load = [&](const Parameter& parameter, const std::string& name) {
    const auto found = left.extract(name);
    if (!found) throw InputError(file.path().string(), " lacks the tensor ", name);
    if (const Shape& shape = file.entry(found.mapped()).type.shape; shape != parameter.layout().global_shape()) {
      throw InputError(file.path().string(), ": ", name, " is ", at::IntArrayRef(shape), ", but with this lora.rank ",
                       "the model needs ", at::IntArrayRef(parameter.layout().global_shape()));
    }
    parameter.master.assign(file.read(found.mapped()));
    parameter.refresh();
  };
  Strings fresh;
  for (const Pair& pair : pairs_of(model, *converter)) {
    const auto [a, b] = adapter_names(pair.theirs.value_or(""));
    if (!left.contains(a) && !left.contains(b)) {
      fresh.push_back(pair.base->name);
      continue;
    }
    load(*pair.a, a);
    load(*pair.b, b);
  }
  if (!left.empty())
    throw InputError(file.path().string(), " holds ", left.begin()->second,
                     ", which is none of the model's adapters. The head and the embedding take none.",
                     advice_on_joined(model_name));
  if (!fresh.empty())
    notes.tensors.push_back(str(fresh.size(), " matrices, such as ", fresh[0], ", get adapters that the folder lacks"));
  if (const Json dropout = read_json_file(folder / kConfig).value("lora_dropout", Json()); dropout > 0)
    notes.ignored_keys.emplace_back("lora_dropout");
  return notes;
}

void write_peft(const fs::path& folder, const Module& model, const Value& options, const Manifest::Base& base,
                at::ScalarType dtype, const std::function<Tensor(const Parameter&)>& read) {
  const std::string& model_name = options.at("name").text;
  if (base.in_hf) require_options_of_base(options, base.path);
  TensorTypes types;
  std::vector<const Parameter*> sources;
  Strings modules;
  const auto converter = hf_converter_for(model_name);
  std::optional<HfWeights> stored;  // The base may join matrices that an export keeps apart.
  if (base.in_hf && model_name != kAnyFamily) stored.emplace(base.path, *converter);
  for (const Pair& pair : pairs_of(model, *converter)) {
    const std::string theirs = pair.theirs.value_or("");
    const HfWeights::Source* source = stored ? stored->find(theirs) : nullptr;
    if (theirs.empty() || (source != nullptr && source->is_part)) {
      throw InputError(pair.base->name,
                       " is not the whole weight of an nn.Linear in transformers, so its adapter has no ",
                       "place in peft's folder. Export without --adapter, which merges it.");
    }
    const auto [a, b] = adapter_names(theirs);
    for (const auto& [name, parameter] : {std::pair(a, pair.a), std::pair(b, pair.b)}) {
      types.emplace_back(str(kPrefix, name), type_of(dtype, parameter->layout().global_shape()));
      sources.push_back(parameter);
    }
    modules.push_back(theirs.substr(0, theirs.rfind('.')));
  }
  write_safetensors(folder / kWeights, types, [&](size_t i) { return read(*sources[i]); });
  const LoraOptions& lora = model.context().tuning.lora;
  const Json config{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", base.in_hf ? Json(portable_name(base.path)) : Json()},
                    {"r", lora.rank},
                    {"lora_alpha", lora.alpha.value_or(static_cast<double>(lora.rank))},
                    {"target_modules", modules}};
  write_durably(folder / kConfig, config.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
  write_durably(folder / kBaseRecord,
                Json{{"model", model_name}, {"fingerprint", base.fingerprint.value_or(0)}}.dump() + '\n');
}

}  // namespace rhea
