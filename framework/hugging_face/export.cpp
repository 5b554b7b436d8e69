#include "rhea/framework/hugging_face/export.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <deque>
#include <iomanip>
#include <random>

#include "rhea/framework/base/crc32c.h"
#include "rhea/framework/base/folder_lock.h"
#include "rhea/framework/config/config.h"
#include "rhea/framework/hugging_face/assets.h"
#include "rhea/framework/hugging_face/lora_base.h"
#include "rhea/framework/hugging_face/peft.h"
#include "rhea/framework/hugging_face/tokenizer.h"
#include "rhea/framework/nn/matmul/lora.h"

namespace rhea {
namespace {

constexpr const char* kUnfinished = ".unfinished-";
constexpr const char* kSourceFile = ".rhea_source";  // What the export was made from, and then its files, a line each.

/// What an export was made from. A manifest has the checksums of all its tensors.
std::string source_of(const CheckpointReader& checkpoint, const ExportOptions& options) {
  std::string settings = str(options.dtype, " ", options.most_bytes_per_file, " ", options.assets,
                             options.takes_evaluated ? "" : " of training", options.as_adapter ? " for peft" : "");
  for (const fs::path& other : options.averaged_with) settings += " " + other.string();
  return str("step ", checkpoint.manifest().progress.step, ", ", crc32c(checkpoint.manifest().to_json() + settings));
}

struct Part {
  std::string source;
  Box box;
  std::function<Tensor(const Tensor&)> rearrange;  // May be empty.
};

/// One tensor of theirs. See HfConverter::Storage::part_rows.
struct Joined {
  std::vector<Part> parts;
  Shape part_rows;
};

/// One safetensors file.
struct Volume {
  TensorTypes types;
  std::vector<Joined> tensors;
  int64_t bytes = 0;
};

/// The model's tensors as an export takes them: from one checkpoint, or as the mean of several. Under LoRA, a matrix is
/// W + s B A.
class ExportedWeights {
 public:
  ExportedWeights(CheckpointReader& checkpoint, const ExportOptions& options)
      : first_(checkpoint), takes_evaluated_(options.takes_evaluated) {
    const auto fingerprint_of = [](const Manifest& manifest) {
      return manifest.base.value_or(Manifest::Base()).fingerprint;
    };
    for (const auto& [name, entry] : checkpoint.manifest().tensors) {
      if (name.starts_with(kModelPrefix)) types_[name] = entry.type;
    }
    for (const fs::path& path : options.averaged_with) {
      const Manifest& theirs = others_.emplace_back(path).manifest();
      const auto refuse = [&](const std::string& what) {
        throw InputError(path.string(), " cannot be averaged with ", checkpoint.folder().string(), ": its ", what,
                         " differs");
      };
      for (const auto& [name, type] : types_) {
        if (!theirs.tensors.contains(name) || theirs.tensors.at(name).type.shape != type.shape) refuse(name);
      }
      if (fingerprint_of(theirs) != fingerprint_of(checkpoint.manifest())) refuse("base");
    }
    if (!checkpoint.manifest().base) return;
    base = std::make_unique<BaseReader>(checkpoint, options.base_path, options.may_run_code);
    for (const Parameter* parameter : base->model().parameters()) {
      const std::string name = kModelPrefix + parameter->name;
      types_.erase(name);
      if (parameter->is_adapter) continue;
      types_[name] = type_of(at::kFloat, parameter->layout().global_shape());
      in_base_[name] = parameter;
    }
  }

  const std::map<std::string, TensorType>& types() const { return types_; }

  Tensor read(const Part& part) {
    const auto read_from = [&](CheckpointReader& checkpoint) {
      return in_base_.contains(part.source) ? merged(checkpoint, part) : saved(checkpoint, part.source, part.box);
    };
    Tensor mean = read_from(first_);
    for (double count = 1; CheckpointReader& other : others_) {
      if (mean.is_floating_point()) mean.lerp_(read_from(other), 1 / ++count);
    }
    return part.rearrange ? part.rearrange(mean) : mean;
  }

  Tensor read(const Joined& tensor) {
    if (tensor.part_rows.empty()) return read(tensor.parts[0]);
    Tensors parts;
    for (size_t i = 0; i < tensor.parts.size(); ++i)
      parts.push_back(read(tensor.parts[i]).unflatten(0, {-1, tensor.part_rows[i]}));
    return at::cat(parts, 1).flatten(0, 1);
  }

  std::unique_ptr<BaseReader> base;  ///< Null without LoRA.

 private:
  Tensor saved(CheckpointReader& checkpoint, const std::string& name, const Box& box) const {
    const at::ScalarType stored = dtype_of(checkpoint.manifest().tensors.at(name).type);
    Tensor tensor = at::empty(box.sizes, at::isFloatingType(stored) ? at::kFloat : stored);
    checkpoint.read(takes_evaluated_ ? checkpoint.evaluated_name(name) : name, box, tensor);
    return tensor;
  }

  /// A part is cut only along axis 0, which counts either a matrix's rows or experts.
  Tensor merged(CheckpointReader& checkpoint, const Part& part) {
    const Tensor values = part.box.of(base->read(*in_base_.at(part.source)));
    const auto [a, b] = adapter_names(part.source);
    if (!checkpoint.manifest().tensors.contains(a)) return values.clone();
    const auto lora = Schema::read_known<LoraOptions>(checkpoint.config().at("lora"));
    Box of_a = part.box, of_b = part.box;
    of_a.offsets.end()[-2] = 0;
    of_a.sizes.end()[-2] = of_b.sizes.back() = lora.rank;
    return saved(checkpoint, b, of_b).matmul(saved(checkpoint, a, of_a)).mul_(lora.scale()).add_(values);
  }

  CheckpointReader& first_;
  std::deque<CheckpointReader> others_;
  bool takes_evaluated_;
  std::map<std::string, TensorType> types_;
  std::map<std::string, const Parameter*> in_base_;
};

/// Throws InputError if a value does not fit the dtype.
Tensor narrowed(const Tensor& values, at::ScalarType dtype, const std::string& name) {
  Tensor result = values.to(dtype).contiguous();
  if (result.isfinite().all().item<bool>()) return result;
  throw InputError(name, " has the value ", values.abs().max().item<float>(), ", which ",
                   c10::getDtypeNames(dtype).first, " cannot hold (see checkpoint.export_dtype)");
}

std::vector<Volume> plan_volumes(ExportedWeights& weights, const HfConverter& converter, const Json& config,
                                 const ExportOptions& options) {
  std::vector<Volume> volumes(1);
  const auto add = [&](const std::string& name, const TensorType& type, const Joined& tensor) {
    if (volumes.back().bytes > 0 && volumes.back().bytes + type.bytes() > options.most_bytes_per_file)
      volumes.emplace_back();
    volumes.back().types.emplace_back(name, type);
    volumes.back().tensors.push_back(tensor);
    volumes.back().bytes += type.bytes();
  };
  // A tensor of several parts waits here for the last of them.
  std::map<std::string, std::map<size_t, Part>> waiting;
  const auto add_part = [&](const std::string& name, TensorType type, const Part& part) {
    const std::string whole = name.substr(0, name.rfind('#'));
    Joined tensor{{}, converter.storage(whole, config).part_rows};
    waiting[whole][std::stoul(name.substr(whole.size() + 1))] = part;
    if (waiting[whole].size() < tensor.part_rows.size()) return;
    type.shape[0] = 0;
    for (const auto& entry : waiting[whole]) type.shape[0] += tensor.parts.emplace_back(entry.second).box.sizes[0];
    add(whole, type, tensor);
  };
  for (const auto& [source, whole_type] : weights.types()) {
    const Part whole{source, Box::whole(whole_type.shape)};
    const int64_t rows = whole_type.shape.empty() ? 0 : whole_type.shape[0];
    const auto counterparts = converter.counterparts(source.substr(kModelPrefix.size()), rows);
    if (counterparts.empty() && weights.read(whole).any().item<bool>())
      throw InputError(source, " is not zero, and transformers has no place for it");
    for (const auto& [name, index] : counterparts) {
      Part part = whole;
      if (index) std::tie(part.box.offsets[0], part.box.sizes[0]) = std::pair(*index, 1);
      const HfConverter::Storage storage = converter.storage(name, config);
      Shape shape(part.box.sizes.begin() + (index ? 1 : 0), part.box.sizes.end());
      part.rearrange = storage.to_theirs;
      if (part.rearrange) shape = part.rearrange(at::empty(shape, at::kMeta)).sizes().vec();
      const at::ScalarType stored = dtype_of(whole_type);
      const TensorType type = type_of(!at::isFloatingType(stored) ? stored
                                      : storage.stays_fp32        ? at::kFloat
                                                                  : options.dtype,
                                      shape);
      if (name.find('#') != std::string::npos) {
        add_part(name, type, part);
        continue;
      }
      add(name, type, {{part}});
      for (const std::string& copy : storage.copies) add(copy, type, {{part}});
    }
  }
  return volumes;
}

void write_weights(ExportedWeights& weights, const std::vector<Volume>& volumes, const fs::path& folder) {
  Json index;
  int64_t total = 0;
  for (size_t i = 0; i < volumes.size(); ++i) {
    const Volume& volume = volumes[i];
    const std::string number = str(std::setfill('0'), "-", std::setw(5), i + 1, "-of-", std::setw(5), volumes.size());
    const std::string file = str("model", volumes.size() > 1 ? number : "", ".safetensors");
    write_safetensors(folder / file, volume.types, [&](size_t t) {
      const TensorType& type = volume.types[t].second;
      return narrowed(weights.read(volume.tensors[t]), dtype_of(type), volume.tensors[t].parts[0].source)
          .view(type.shape);
    });
    for (const auto& entry : volume.types) index["weight_map"][entry.first] = file;
    index["metadata"]["total_size"] = total += volume.bytes;
  }
  if (weights.base) weights.base->confirm();
  if (volumes.size() > 1) write_durably(folder / "model.safetensors.index.json", index.dump(2) + '\n');
}

/// The folder will name the base, so that must still be the right one.
void write_adapters(ExportedWeights& weights, const Value& model, at::ScalarType dtype, const fs::path& folder) {
  BaseReader& base = *weights.base;
  if (base.record().in_hf) {
    for (const Parameter* parameter : base.model().parameters()) {
      if (!parameter->is_adapter) base.read(*parameter);
    }
    base.confirm();
  }
  write_peft(folder, base.model(), model, base.record(), dtype, [&](const Parameter& adapter) {
    const Part whole{kModelPrefix + adapter.name, Box::whole(adapter.layout().global_shape())};
    return narrowed(weights.read(whole), dtype, whole.source);
  });
}

/// The config.json of a folder that the export descends from. It is empty if there is none.
Json config_in(const fs::path& source, const HfConverter& converter) {
  const Json config = source.empty() ? Json::object() : read_json_object(source / "config.json");
  const Json known = converter.model_types();
  return std::count(known.begin(), known.end(), config.value("model_type", Json())) > 0 ? converter.text_config(config)
                                                                                        : config;
}

void require_assets(const fs::path& assets) {
  if (!assets.empty() && !fs::is_directory(assets))
    throw InputError("model.hf_assets_path ", quote(assets.string()), " is not a folder");
}

}  // namespace

void check_exportable(const Value& model) {
  hf_converter_for(model.at("name").text)->write_config(model);
  require_assets(model.at("hf_assets_path").text);
}

bool is_export_of(const fs::path& folder, const CheckpointReader& checkpoint, const ExportOptions& options) {
  if (!fs::exists(folder / kSourceFile)) return false;
  const Strings lines = split(read_text(folder / kSourceFile, INT32_MAX), '\n');
  return !lines.empty() && lines[0] == source_of(checkpoint, options) &&
         std::all_of(lines.begin() + 1, lines.end(),
                     [&](const std::string& file) { return fs::exists(folder / file); });
}

void remove_unfinished_exports(const fs::path& folder) {
  const std::string prefix = folder.filename().string() + kUnfinished;
  std::error_code ignored;  // What cannot be removed only takes space.
  for (const fs::path& path :
       std::vector<fs::path>(fs::directory_iterator(fs::absolute(folder).parent_path(), ignored), {})) {
    const std::string name = path.filename();
    if (!name.starts_with(prefix) || name.find_first_not_of("0123456789", prefix.size()) != std::string::npos) continue;
    try {
      const FolderLock unused(path);
      fs::remove_all(path, ignored);
    } catch (const InputError&) {
      continue;  // Another process is still writing it.
    }
  }
}

std::string export_hf(CheckpointReader& checkpoint, const fs::path& folder, const ExportOptions& options,
                      const std::function<void()>& make_way) {
  const Value& run = checkpoint.config();
  const std::optional<Manifest::Base>& base = checkpoint.manifest().base;
  if (options.as_adapter && !base) throw InputError("--adapter needs a run with lora.rank, which this was not");
  if (options.as_adapter && !options.averaged_with.empty())
    throw InputError("--adapter cannot go with --average_with, as a mean of products B A has a higher rank");
  const auto converter = hf_converter_for(run.at("model").at("name").text);
  fs::path named = options.assets.empty() ? fs::path(run.at("model").at("hf_assets_path").text) : options.assets;
  if (base && base->in_hf && !options.base_path.empty() && !fs::is_directory(named)) named = options.base_path;
  const DataTokenizer data = checkpoint.data_tokenizer();
  const bool takes_datas =
      !HfTokenizer::is_in(named) && (named.empty() ? !data.folder.empty() : HfTokenizer::is_in(data.folder));
  const fs::path assets = takes_datas ? fs::path(data.folder) : named;
  require_assets(options.assets);
  Json config{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  config.update(converter->write_config(run.at("model")));
  const Value& start = run.at("checkpoint");
  ExportedWeights weights(checkpoint, options);
  const fs::path imported = base && base->in_hf                             ? weights.base->record().path
                            : start.at("initial_load_in_hf").text == "true" ? start.at("initial_load_path").text
                                                                            : "";
  if (run.at("model").at("name").text != kAnyFamily) {  // There the key may be the size of a table.
    adopt_context_length(config_in(fs::is_directory(imported) ? imported : named, *converter),
                         std::stoll(run.at("training").at("seq_len").text), config);
  }
  config["dtype"] = config["torch_dtype"] = c10::getDtypeNames(options.dtype).first;

  remove_unfinished_exports(folder);
  const fs::path workplace = str(folder.string(), kUnfinished, std::random_device()());
  const auto clear = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(workplace, ignored);
  });
  const FolderLock in_use(workplace);
  const fs::path unfinished = workplace / "files";
  fs::create_directory(unfinished);
  if (!assets.empty())
    adopt_tokenizer(assets, config_in(fs::is_directory(named) ? named : assets, *converter), unfinished, config);
  follow_training_data(data, takes_datas, unfinished, config);
  if (options.as_adapter) {
    write_adapters(weights, run.at("model"), options.dtype, unfinished);
  } else {
    write_durably(unfinished / "config.json", config.dump(2) + '\n');
    write_weights(weights, plan_volumes(weights, *converter, config, options), unfinished);
  }
  Strings lines{source_of(checkpoint, options)};
  for (const fs::directory_entry& entry : fs::directory_iterator(unfinished)) lines.push_back(entry.path().filename());
  write_durably(unfinished / kSourceFile, join(lines, "\n"));
  make_way();
  rename_durably(unfinished, folder);

  const std::string done =
      str("Exported ", options.takes_evaluated && checkpoint.holds(kEvaluatedPrefix) ? "the evaluated weights of " : "",
          checkpoint.folder().string(),
          options.averaged_with.empty() ? "" : str(", averaged with ", options.averaged_with.size(), " more,"), " to ",
          folder.string());
  if (options.as_adapter && base && !base->in_hf)
    return done + ". It names no base, as that is not a Hugging Face folder. Export the base with --evaluated=false.";
  if (!assets.empty() && !fs::is_directory(assets)) {
    return str(done, ", without a tokenizer, special ids or context length from ", assets.string(),
               ", which is gone. Name its new place in model.hf_assets_path, and export again.");
  }
  return done + (HfTokenizer::is_in(folder) ? "" : ", without a tokenizer (see model.hf_assets_path)");
}

}  // namespace rhea
