#include "rhea/framework/hugging_face/weights.h"

#include <ATen/ATen.h>

#include <set>

#include "rhea/framework/base/json.h"
#include "rhea/framework/hugging_face/pickled.h"
#include "rhea/framework/hugging_face/quantized.h"

namespace rhea {
namespace {

/// The one file of weights or the index of several, in the order in which transformers looks. Empty if there is none.
fs::path first_weight_file(const fs::path& folder, const Json& config) {
  const Json named = config.value("transformers_weights", Json());
  for (const std::string& name :
       named.is_string() ? Strings{named.get<std::string>()} : Strings{"model.safetensors", "pytorch_model.bin"}) {
    for (const char* ending : {"", ".index.json"}) {
      if (fs::exists(folder / (name + ending))) return folder / (name + ending);
    }
  }
  return {};
}

std::set<fs::path> weight_files(const fs::path& folder, const Json& config) {
  const fs::path first = first_weight_file(folder, config);
  if (first.empty())
    throw InputError(folder.string(), " has neither model.safetensors, nor pytorch_model.bin, nor an index of either");
  if (first.extension() != ".json") return {first};
  return naming_source(first, [&] {
    std::set<fs::path> files;
    for (const Json index = read_json_file(first); const Json& name : index.at("weight_map"))
      files.insert(folder / name.get<std::string>());
    return files;
  });
}

}  // namespace

bool HfWeights::are_in(const fs::path& folder, const Json& config) {
  return !first_weight_file(folder, config).empty();
}

HfWeights::HfWeights(const fs::path& folder, const HfConverter& converter)
    : folder_(folder), converter_(converter), config_(read_json_file(folder / "config.json")) {
  std::map<std::string, Source> stored;
  for (const fs::path& path : weight_files(folder, config_)) {
    if (path.extension() == ".bin") {
      stored.merge(read_pickled(path));
      continue;
    }
    const auto file = std::make_shared<SafetensorsReader>(path);
    for (const auto& [name, entry] : file->entries()) {
      stored[name] = {str(path.string(), ": ", name), entry.type.dtype, entry.type.shape,
                      [file, own = name](const Box& box) { return file->read(own, box); }};
    }
  }
  naming_source(folder, [&] { widen_quantized(stored, config_); });
  for (auto& [name, source] : stored) {
    if (!name.ends_with("rotary_emb.inv_freq")) add(name, std::move(source));
  }
}

// Stacked experts are shown one by one, unless the converter knows the stack. gate_up_proj is
// [experts, 2 x hidden, dim] with the gate's rows first, and down_proj [experts, dim, hidden].
void HfWeights::add(const std::string& name, Source source) {
  const bool is_gate_up = name.ends_with(".experts.gate_up_proj");
  if (source.shape.size() != 3 || (!is_gate_up && !name.ends_with(".experts.down_proj")) || storage_of(name).to_ours) {
    if (const auto usual = converter_.usual_name(name)) sources_[*usual] = std::move(source);
    return;
  }
  const Strings matrices = is_gate_up ? Strings{"gate", "up"} : Strings{"down"};
  const int64_t rows = source.shape[1] / std::ssize(matrices);
  for (int64_t expert = 0; expert < source.shape[0]; ++expert) {
    for (int64_t i = 0; i < std::ssize(matrices); ++i) {
      const auto read = [stack = source.read, expert, first = i * rows](const Box& box) {
        return stack({{expert, first + box.offsets[0], box.offsets[1]}, {1, box.sizes[0], box.sizes[1]}})[0];
      };
      add(str(name.substr(0, name.rfind('.') + 1), expert, ".", matrices[i], "_proj.weight"),
          {source.label, source.dtype, {rows, source.shape[2]}, read});
    }
  }
}

/// A model that was saved without its head lacks the prefix.
std::string HfWeights::stored_name(const std::string& name) const {
  constexpr std::string_view kPrefix = "model.";
  return !sources_.contains(name) && name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

const HfWeights::Source* HfWeights::find(const std::string& name) const {
  const auto found = sources_.find(stored_name(name));
  return found == sources_.end() ? nullptr : &found->second;
}

HfWeights::Source HfWeights::take(const std::string& name) {
  auto found = sources_.extract(stored_name(name));
  if (!found) throw InputError(folder_.string(), " lacks the tensor ", name);
  return std::move(found.mapped());
}

Strings HfWeights::left_over() const {
  Strings names;
  for (const auto& [name, source] : sources_) {
    if (!converter_.is_optional(name, config_))
      throw InputError(folder_.string(), " holds the tensor ", name, ", which the model lacks");
    names.push_back(name);
  }
  return names;
}

}  // namespace rhea
