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

/// Some files have a recurrent layer's convolution in three tensors, which transformers joins as it loads them.
void join_convolutions(std::map<std::string, HfWeights::Source>& stored) {
  constexpr std::string_view kFirst = "q_conv1d.weight";
  for (auto entry = stored.begin(); entry != stored.end();) {
    const std::string name = entry->first;
    const std::string layer = name.ends_with(kFirst) ? name.substr(0, name.size() - kFirst.size()) : "";
    std::vector<HfWeights::Source> parts;
    for (const char* kind : {"q", "k", "v"}) {
      const auto found = layer.empty() ? stored.end() : stored.find(str(layer, kind, "_conv1d.weight"));
      if (found != stored.end() && found->second.shape.size() == 3) parts.push_back(found->second);
    }
    if (parts.size() == 3) {
      HfWeights::Source whole = parts[0];
      whole.shape[0] += parts[1].shape[0] + parts[2].shape[0];
      whole.read = [parts](const Box& box) {
        Tensors values;
        for (const HfWeights::Source& part : parts) values.push_back(part.read(Box::whole(part.shape)));
        return box.of(at::cat(values));
      };
      for (const char* kind : {"q", "k", "v"}) stored.erase(str(layer, kind, "_conv1d.weight"));
      stored[layer + "conv1d.weight"] = whole;
    }
    entry = stored.upper_bound(name);
  }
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
  join_convolutions(stored);
  for (auto& [name, source] : stored) {
    if (!name.ends_with("rotary_emb.inv_freq")) add(name, std::move(source));
  }
}

// Stacked experts are shown one by one, unless the converter knows the stack. gate_up_proj is
// [experts, 2 x hidden, dim] with the gate's rows first, and down_proj [experts, dim, hidden].
void HfWeights::add(const std::string& name, Source source) {
  if (const Shape rows = storage_of(name).part_rows; !rows.empty()) return add_parts(name, source, rows);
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

void HfWeights::add_parts(const std::string& name, const Source& whole, const Shape& part_rows) {
  const int64_t period = c10::sum_integers(part_rows);
  if (whole.shape.empty() || period <= 0 || whole.shape[0] % period != 0) {
    throw InputError(whole.label, " is ", at::IntArrayRef(whole.shape),
                     ", but by the numbers and sizes of the heads in config.json, it has a multiple of ", period,
                     " rows");
  }
  for (int64_t i = 0, first = 0; i < std::ssize(part_rows); first += part_rows[i++]) {
    Source part = whole;
    part.is_part = true;
    part.shape[0] = whole.shape[0] / period * part_rows[i];
    part.read = [read = whole.read, period, first, rows = part_rows[i]](Box box) {
      const Tensor ours = at::arange(box.offsets[0], box.offsets[0] + box.sizes[0]);
      const Tensor theirs = ours.div(rows, "floor") * period + first + ours % rows;
      box.offsets[0] = theirs[0].item<int64_t>();
      box.sizes[0] = theirs[-1].item<int64_t>() + 1 - box.offsets[0];
      return read(box).index_select(0, theirs - box.offsets[0]);
    };
    add(HfConverter::part_name(name, i), part);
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
