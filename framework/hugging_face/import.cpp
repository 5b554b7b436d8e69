#include "rhea/framework/hugging_face/import.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

using Source = HfWeights::Source;

template <class T>
std::vector<T> tail(const std::vector<T>& values) {
  return {values.begin() + 1, values.end()};
}

void require_shape(const Source& source, const Shape& shape) {
  if (source.shape == shape && std::ranges::count(Strings{"F64", "F32", "F16", "BF16"}, source.dtype) > 0) return;
  throw InputError(source.label, " is ", source.dtype, " ", at::IntArrayRef(source.shape),
                   ", but the model needs floating point ", at::IntArrayRef(shape),
                   ". Its sizes come from config.json (hidden_size and so on), unless the section `model` sets them.");
}

/// Calls `action` on a few rows of a matrix at a time, since a table may take gigabytes.
void for_each_stretch(const Shape& shape, const std::function<void(const Box&)>& action) {
  constexpr int64_t kRows = 4096;
  for (int64_t first = 0; first < shape[0]; first += kRows)
    action({{first, 0}, {std::min(kRows, shape[0] - first), shape[1]}});
}

/// An embedding or a head, which may have more rows than the source. A new token gets the mean of the old rows, so its
/// logit is the mean logit and the model's predictions hardly change (Hewitt 2021, "Initializing new word embeddings").
void load_table(const Source& source, const ShardedTensor& target) {
  const Shape& shape = target.global_shape();
  require_shape(source, {source.shape.empty() ? shape[0] : std::min(source.shape[0], shape[0]), shape[1]});
  const Box& box = target.layout().box();
  const Box old = box.intersection(Box::whole(source.shape));
  if (old.numel() > 0) target.local().narrow(0, 0, old.sizes[0]).copy_(source.read(old));
  if (old.numel() == box.numel()) return;
  const Tensor sum = at::zeros({shape[1]}, at::kDouble);
  for_each_stretch(source.shape, [&](const Box& rows) { sum.add_(source.read(rows).sum(0, false, at::kDouble)); });
  target.local().slice(0, old.sizes[0]).copy_((sum / source.shape[0]).narrow(0, box.offsets[1], box.sizes[1]));
}

/// One index of their axis 0 at a time, of which each holds several of ours.
void load_rearranged(const Source& source, const HfConverter::Storage& storage, const ShardedTensor& target) {
  require_shape(source, storage.to_theirs(at::empty(target.global_shape(), at::kMeta)).sizes().vec());
  const Box& box = target.layout().box();
  Box theirs = Box::whole(source.shape);
  Box ours = Box::whole(target.global_shape());
  ours.sizes[0] /= std::exchange(theirs.sizes[0], 1);
  for (; theirs.offsets[0] < source.shape[0]; ++theirs.offsets[0], ours.offsets[0] += ours.sizes[0]) {
    const Box both = box.intersection(ours);
    if (both.numel() > 0)
      both.relative_to(box).of(target.local()).copy_(both.relative_to(ours).of(storage.to_ours(source.read(theirs))));
  }
}

/// Adds to `missing` the optional tensors that the folder lacks.
void load_counterparts(HfWeights& weights, const HfConverter& converter, const Parameter& parameter, uint64_t seed,
                       Strings& missing) {
  const ShardedTensor& target = parameter.master;
  const Box& box = target.layout().box();
  const auto counterparts = converter.counterparts(parameter.name, target.global_shape()[0]);
  const auto is_missing = [&](const std::string& theirs) {
    return weights.find(theirs) == nullptr && converter.is_optional(theirs, weights.config());
  };
  if (parameter.init.is_random() && std::ranges::any_of(counterparts, is_missing, &HfConverter::Counterpart::name))
    parameter.initialise(seed);
  for (const auto& [theirs, index] : counterparts) {
    if (is_missing(theirs)) {
      missing.push_back(theirs);
      continue;
    }
    const Source source = weights.take(theirs);
    if (const HfConverter::Storage storage = weights.storage_of(theirs); storage.to_ours) {
      load_rearranged(source, storage, target);
      continue;
    }
    if (!index && box.sizes.size() == 2 && (parameter.role == Role::kEmbedding || parameter.role == Role::kHead)) {
      load_table(source, target);
      continue;
    }
    require_shape(source, index ? tail(target.global_shape()) : target.global_shape());
    if (box.numel() == 0) continue;  // Other ranks hold it.
    if (!index) {
      target.local().copy_(source.read(box));
    } else if (const int64_t local = *index - box.offsets[0]; local >= 0 && local < box.sizes[0]) {
      target.local()[local].copy_(source.read({tail(box.offsets), tail(box.sizes)}));
    }
  }
}

/// A tied model may store its head too, or only that.
void load_tied_table(HfWeights& weights, const HfConverter& converter, const Parameter& embedding) {
  const std::string name = converter.counterparts(embedding.name, embedding.master.global_shape()[0]).at(0).name;
  load_table(weights.take(HfWeights::kHead), embedding.master);
  if (weights.find(name) == nullptr) return;
  const Tensor head = embedding.master.local().clone();
  load_table(weights.take(name), embedding.master);
  if (!at::equal(head, embedding.master.local()))
    throw InputError(HfWeights::kHead,
                     " differs from the embedding that it is tied to. Set model.tie_embeddings=false.");
}

/// transformers leaves them untied then, whatever config.json says. The first rows tell; loading compares the rest.
bool stores_another_head(const HfWeights& weights) {
  constexpr int64_t kRows = 256;
  const Source* embedding = weights.find(HfWeights::kEmbedding);
  const Source* head = weights.find(HfWeights::kHead);
  if (embedding == nullptr || head == nullptr || head->shape != embedding->shape || head->shape.size() != 2)
    return false;
  const Box rows{{0, 0}, {std::min(kRows, head->shape[0]), head->shape[1]}};
  return !at::equal(head->read(rows).to(at::kFloat), embedding->read(rows).to(at::kFloat));
}

/// The name of the model that is to read a model_type. A plugin comes before a built-in, and transformers' code last.
std::string reader_of(const std::string& type, const std::string& asked) {
  Strings known;
  Strings names = asked == kAnyFamily ? Strings() : convertible_models();
  std::ranges::stable_partition(names, [](const std::string& name) { return hf_converters().is_users(name); });
  std::ranges::stable_partition(names, [&](const std::string& name) { return name == asked; });
  const auto found = std::ranges::find_if(names, [&](const std::string& name) {
    std::ranges::copy(hf_converters().make(name)->model_types(), std::back_inserter(known));
    return std::ranges::count(known, type) > 0;
  });
  std::string name = found != names.end() ? *found : kAnyFamily;
  if (name == kAnyFamily && !python_hooks()) {
    throw InputError(known.empty() ? "" : str("its model_type is ", quote(type), "; built in are ", join(known), ". "),
                     needs_python(str("model.name: ", kAnyFamily)));
  }
  if (!asked.empty() && asked != name && asked != type) {
    throw InputError("it holds a model of the type ", type, ", but model.name is ", asked, ". Set that to ", name,
                     ", or leave it out.");
  }
  return name;
}

Json read_or_advise(const HfConverter& converter, const std::string& name, const Json& config) {
  try {
    return converter.read_config(config);
  } catch (const InputError& error) {
    if (name == kAnyFamily) throw;
    throw InputError(error.what(), "\n  With the pip package, model.name: ", kAnyFamily,
                     " takes transformers' own code.");
  }
}

}  // namespace

Value hf_model_options(const fs::path& folder, const std::string& asked) {
  const fs::path path = folder / "config.json";
  if (!fs::is_directory(folder)) {
    throw InputError("checkpoint.initial_load_path ", quote(folder.string()),
                     " is not a folder. A model on the Hugging Face Hub has a name of the form OWNER/MODEL.");
  }
  return naming_source(path, [&] {
    Json config = read_json_file(path);
    const std::string name = reader_of(config.at("model_type"), lowercase(asked));
    const auto converter = hf_converters().make(name);
    if (config.contains("auto_map")) config["_name_or_path"] = folder;  // Where that code lies.
    Json options = read_or_advise(*converter, name, config);
    options["name"] = name;
    if (name != kAnyFamily && HfWeights::are_in(folder, config)) {
      const HfWeights weights(folder, *converter);
      if (options.value("tie_embeddings", Json()) == true && stores_another_head(weights))
        options["tie_embeddings"] = false;
      converter->fit_to_weights(options, [&](const std::string& tensor) { return weights.find(tensor) != nullptr; });
    }
    Value section = parse_yaml(options.dump(), path);
    section.items.push_back({.kind = Value::Kind::kScalar, .key = "hf_assets_path", .text = folder});
    return section;
  });
}

HfImport::HfImport(const fs::path& folder, const std::string& model_name, const Module& model)
    : model_(model),
      converter_(hf_converter_for(model_name)),
      values_of_(converter_->open(folder, model, notes_.tensors)),
      weights_(values_of_ ? nullptr : std::make_unique<HfWeights>(folder, *converter_)),
      has_own_head_(std::ranges::count(model.parameters(), Role::kHead, &Parameter::role) > 0) {
  notes_.ignored_keys = converter_->ignored_keys(read_json_file(folder / "config.json"));
}

void HfImport::load(const Parameter& parameter) {
  if (parameter.master.compact().extra) {  // It is read in fp32, piece by piece, and then split.
    Parameter plain = parameter;
    parameter.master.edit([&](const Tensor& part) {
      plain.master = {part, parameter.layout()};
      load(plain);
    });
  } else if (values_of_) {
    if (parameter.master.local().numel() > 0) parameter.master.assign(at::atleast_1d(values_of_(parameter.name)));
  } else if (parameter.role == Role::kEmbedding && !has_own_head_ && weights_->find(HfWeights::kHead) != nullptr) {
    load_tied_table(*weights_, *converter_, parameter);
  } else {
    load_counterparts(*weights_, *converter_, parameter, model_.context().seed, missing_);
  }
  parameter.refresh();
}

ImportNotes HfImport::finish() {
  if (values_of_) {
    for (const auto& [name, buffer] : model_.buffers()) buffer.copy_(values_of_(name));
    return notes_;
  }
  for (const auto& [name, buffer] : model_.buffers()) {
    for (const auto& [theirs, index] : converter_->counterparts(name, buffer.dim() > 0 ? buffer.size(0) : 0)) {
      if (weights_->find(theirs) == nullptr) continue;  // It keeps its initial value.
      const Source source = weights_->take(theirs);
      const Tensor target = index ? buffer[*index] : buffer;
      require_shape(source, target.sizes().vec());
      target.copy_(source.read(Box::whole(source.shape)));
    }
  }
  const auto note = [&](const Strings& names, const char* fate) {
    if (!names.empty()) notes_.tensors.push_back(str(names.size(), " tensors, such as ", names[0], ", ", fate));
  };
  note(weights_->left_over(), "are in the folder but not in the model, and are left out");
  note(missing_, "are in the model but not in the folder, and keep their initial values");
  return notes_;
}

ImportNotes load_hf_weights(const fs::path& folder, const std::string& model_name, const Module& model) {
  HfImport source(folder, model_name, model);
  for (const Parameter* parameter : model.parameters()) {
    if (!parameter->is_adapter) source.load(*parameter);
  }
  return source.finish();
}

}  // namespace rhea
