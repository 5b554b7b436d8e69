#include "rhea/framework/hugging_face/import.h"

#include <ATen/ATen.h>

#include <set>

#include "rhea/framework/checkpoint/safetensors.h"

namespace rhea {
namespace {

/// A folder's tensors, and which of them are yet to be used.
class HfWeights {
 public:
  explicit HfWeights(const fs::path& folder) : folder_(folder) {
    for (const std::string& file : file_names()) {
      const auto reader = std::make_shared<SafetensorsReader>(folder / file);
      for (const auto& entry : reader->entries()) {
        if (!entry.first.ends_with("rotary_emb.inv_freq")) unused_[entry.first] = reader;
      }
    }
  }

  bool has(const std::string& name) const { return unused_.contains(name); }

  /// Returns the file that holds the tensor.
  std::shared_ptr<SafetensorsReader> take(const std::string& name, const Shape& shape) {
    if (!has(name)) throw InputError(folder_.string(), " lacks the tensor ", name);
    auto reader = unused_.extract(name).mapped();
    const TensorType& type = reader->entry(name).type;
    if (type.shape != shape || !at::isFloatingType(dtype_of(type))) {
      throw InputError(reader->path().string(), ": ", name, " is ", type.dtype, " ", at::IntArrayRef(type.shape),
                       ", but the model needs floating point ", at::IntArrayRef(shape),
                       ". Sizes that are set in the section `model` override those of config.json.");
    }
    return reader;
  }

  void require_all_used() const {
    if (!unused_.empty())
      throw InputError(folder_.string(), " holds the tensor ", unused_.begin()->first, ", which the model lacks");
  }

 private:
  std::set<std::string> file_names() const {
    const fs::path index = folder_ / "model.safetensors.index.json";
    if (fs::exists(folder_ / "model.safetensors")) return {"model.safetensors"};
    if (!fs::exists(index))
      throw InputError(folder_.string(),
                       " has neither model.safetensors nor its index. rhea reads no pickled weights.");
    return naming_source(index, [&] {
      std::set<std::string> names;
      for (const Json json = read_json_file(index); const Json& name : json.at("weight_map"))
        names.insert(fs::path(name.get<std::string>()).filename());
      return names;
    });
  }

  fs::path folder_;
  std::map<std::string, std::shared_ptr<SafetensorsReader>> unused_;
};

template <class T>
std::vector<T> tail(const std::vector<T>& values) {
  return {values.begin() + 1, values.end()};
}

void load(HfWeights& weights, const HfConverter& converter, const std::string& name, const ShardedTensor& target) {
  const Box& box = target.layout().box();
  for (const auto& [theirs, index] : converter.counterparts(name, target.global_shape()[0])) {
    const auto file = weights.take(theirs, index ? tail(target.global_shape()) : target.global_shape());
    if (box.numel() == 0) continue;  // Other ranks hold it.
    if (!index) {
      target.local().copy_(file->read(theirs, box));
    } else if (const int64_t local = *index - box.offsets[0]; local >= 0 && local < box.sizes[0]) {
      target.local()[local].copy_(file->read(theirs, {tail(box.offsets), tail(box.sizes)}));
    }
  }
}

/// Some tied models store the head all the same.
void check_tied_head(HfWeights& weights, const Parameter& embedding) {
  const std::string name = "lm_head.weight";
  if (!weights.has(name)) return;
  const auto file = weights.take(name, embedding.master.global_shape());
  if (!at::equal(file->read(name, embedding.layout().box()).to(at::kFloat), embedding.master.local().cpu())) {
    throw InputError(file->path().string(), ": ", name,
                     " differs from the embedding that it is tied to. Set model.tie_embeddings=false.");
  }
}

}  // namespace

Json read_json_file(const fs::path& path) {
  constexpr int64_t kLargest = 1 << 27;
  return naming_source(path, [&] { return parse_json(read_text(path, kLargest)); });
}

Value hf_model_options(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  if (!fs::is_directory(folder)) {
    throw InputError("checkpoint.initial_load_path ", quote(folder.string()),
                     " is not a folder. Fetch a model with: hf download NAME --local-dir FOLDER");
  }
  return naming_source(path, [&] {
    const Json config = read_json_file(path);
    const std::string type = config.at("model_type");
    Strings known;
    for (const std::string& name : convertible_models()) {
      const auto converter = hf_converters().make(name);
      std::ranges::copy(converter->model_types(), std::back_inserter(known));
      if (std::ranges::count(known, type) == 0) continue;
      Json options = converter->read_config(config);
      options["name"] = name;
      Value section = parse_yaml(options.dump(), path);
      section.items.push_back({.kind = Value::Kind::kScalar, .key = "hf_assets_path", .text = folder});
      return section;
    }
    throw InputError("its model_type is ", quote(type), "; rhea reads ", join(known));
  });
}

void load_hf_weights(const fs::path& folder, const std::string& model_name, const Module& model) {
  const auto converter = hf_converter_for(model_name);
  HfWeights weights(folder);
  const Parameters parameters = model.parameters();
  for (const Parameter* parameter : parameters) {
    load(weights, *converter, parameter->name, parameter->master);
    parameter->refresh();
  }
  const auto with_role = [&](Role role) { return std::ranges::find(parameters, role, &Parameter::role); };
  if (with_role(Role::kHead) == parameters.end() && with_role(Role::kEmbedding) != parameters.end())
    check_tied_head(weights, **with_role(Role::kEmbedding));
  weights.require_all_used();
}

}  // namespace rhea
