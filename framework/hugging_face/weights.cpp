#include "rhea/framework/hugging_face/weights.h"

#include <ATen/ATen.h>

#include <set>

#include "rhea/framework/hugging_face/import.h"

namespace rhea {
namespace {

std::set<fs::path> weight_files(const fs::path& folder) {
  const Json named = read_json_file(folder / "config.json").value("transformers_weights", Json());
  fs::path first = folder / (named.is_string() ? named.get<std::string>() : "model.safetensors");
  if (!fs::exists(first)) first += ".index.json";
  if (!fs::exists(first)) {
    throw InputError(folder.string(), " has neither model.safetensors nor its index. rhea reads no pickled weights; ",
                     "AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(FOLDER) converts them.");
  }
  if (first.extension() != ".json") return {first};
  return naming_source(first, [&] {
    std::set<fs::path> files;
    for (const Json index = read_json_file(first); const Json& name : index.at("weight_map"))
      files.insert(folder / name.get<std::string>());
    return files;
  });
}

}  // namespace

HfWeights::HfWeights(const fs::path& folder) : folder_(folder) {
  for (const fs::path& path : weight_files(folder)) {
    const auto file = std::make_shared<SafetensorsReader>(path);
    for (const auto& entry : file->entries()) add(file, entry.first);
  }
}

void HfWeights::add(const std::shared_ptr<SafetensorsReader>& file, const std::string& name) {
  if (name.ends_with("rotary_emb.inv_freq")) return;
  const Shape& shape = file->entry(name).type.shape;
  sources_[name] = {file, name, shape};

  // gate_up_proj is [experts, 2 x hidden, dim] with the gate's rows first, and down_proj [experts, dim, hidden].
  const bool is_gate_up = name.ends_with(".experts.gate_up_proj");
  if (shape.size() != 3 || (!is_gate_up && !name.ends_with(".experts.down_proj"))) return;
  sources_.erase(name);
  const Strings matrices = is_gate_up ? Strings{"gate", "up"} : Strings{"down"};
  const int64_t rows = shape[1] / std::ssize(matrices);
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    for (int64_t i = 0; i < std::ssize(matrices); ++i) {
      sources_[str(name.substr(0, name.rfind('.') + 1), expert, ".", matrices[i], "_proj.weight")] = {
          file, name, {rows, shape[2]}, expert, i * rows};
    }
  }
}

Tensor HfWeights::Source::read(const Box& box) const {
  if (!expert) return file->read(name, box);
  return file->read(name, {{*expert, first_row + box.offsets[0], box.offsets[1]}, {1, box.sizes[0], box.sizes[1]}})[0];
}

const HfWeights::Source* HfWeights::find(const std::string& name) const {
  constexpr std::string_view kPrefix = "model.";  // A model that was saved without its head lacks it.
  auto found = sources_.find(name);
  if (found == sources_.end() && name.starts_with(kPrefix)) found = sources_.find(name.substr(kPrefix.size()));
  return found == sources_.end() ? nullptr : &found->second;
}

HfWeights::Source HfWeights::take(const std::string& name) {
  const Source* found = find(name);
  if (found == nullptr) throw InputError(folder_.string(), " lacks the tensor ", name);
  return sources_.extract(sources_.contains(name) ? name : name.substr(name.find('.') + 1)).mapped();
}

void HfWeights::require_all_taken() const {
  if (!sources_.empty())
    throw InputError(folder_.string(), " holds the tensor ", sources_.begin()->first, ", which the model lacks");
}

}  // namespace rhea
