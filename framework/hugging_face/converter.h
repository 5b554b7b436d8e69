#pragma once

#include <optional>

#include "rhea/framework/base/json.h"
#include "rhea/framework/base/registry.h"
#include "rhea/framework/config/value.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

class Module;

/// The model that runs transformers' own code, and so reads any `model_type`. The Python package registers it.
inline constexpr const char* kAnyFamily = "transformers";

/// Translates between one of rhea's models and the transformers library's layout of it.
class HfConverter {
 public:
  /// A tensor of theirs: the whole of one of ours, or one index of its axis 0.
  struct Counterpart {
    std::string name;
    std::optional<int64_t> index;
  };

  virtual ~HfConverter() = default;

  /// The values of `model_type` that it reads.
  virtual Strings model_types() const = 0;

  /// From config.json to the `model` section, with every size. Throws InputError for a feature that the model lacks.
  virtual Json read_config(const Json& config) const = 0;

  /// From the resolved `model` section to config.json. Throws InputError if transformers has no such model.
  virtual Json write_config(const Value& model) const = 0;

  /// For a parameter or buffer whose axis 0 has `rows`. One with no counterpart must be zero.
  virtual std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const = 0;

  /// The name that counterparts() uses for a tensor of a folder, or nothing for one that is passed over.
  virtual std::optional<std::string> usual_name(const std::string& stored) const { return stored; }

  /// Where counterparts() would not do: a function from the name of each of the model's tensors to its whole values.
  virtual std::function<Tensor(const std::string&)> open(const fs::path& /*folder*/, const Module& /*model*/,
                                                         Strings& /*notes*/) const {
    return {};
  }

  /// Corrects the `model` section where config.json promises tensors that the folder need not have.
  virtual void fit_to_weights(Json& /*model*/, const std::function<bool(const std::string& name)>& /*has*/) const {}

  /// Whether the folder may hold this tensor though the model lacks it, or the reverse. The log says so.
  virtual bool is_optional(const std::string& /*their_name*/, const Json& /*config*/) const { return false; }

  /// The keys of config.json that change training in transformers, and that read_config() passes over. Training is
  /// refused unless checkpoint.allow_changes names them.
  virtual Strings ignored_keys(const Json& /*config*/) const { return {}; }

  /// The language model's keys, with transformers' defaults for its context length and special ids.
  virtual Json text_config(const Json& config) const { return config; }

  /// What is unusual about a tensor of theirs.
  struct Storage {
    /// If its elements are in another order than ours. Both take any run of whole indices of their axis 0.
    std::function<Tensor(const Tensor&)> to_theirs, to_ours;
    bool stays_fp32 = false;  ///< In an export to 16 bits.
    Strings copies;           ///< Further names under which an export stores it.

    /// If it holds several of our tensors: how many rows of each come in turn, over and over until its end. Part i is
    /// then the counterpart part_name(name, i).
    Shape part_rows;
  };
  static std::string part_name(const std::string& name, size_t part) { return str(name, "#", part); }
  virtual Storage storage(const std::string& /*their_name*/, const Json& /*config*/) const { return {}; }
};

/// By the name of rhea's model.
Registry<HfConverter>& hf_converters();

/// The models that have one. A built-in converter does not serve a plugin's model that has taken its model's name.
Strings convertible_models();

/// For a resolved config: whether its model may run code from its own folder.
bool trusts_remote_code(const Value& config);

/// Throws InputError if a checkpoint's config says so, and the user has not said it again.
void require_trust(const Value& saved_config, bool is_given);

/// Throws InputError if the model has none.
std::unique_ptr<HfConverter> hf_converter_for(const std::string& model_name);

}  // namespace rhea

#define RHEA_REGISTER_HF_CONVERTER(model_name, Type) RHEA_REGISTER(::rhea::hf_converters(), model_name, Type)
