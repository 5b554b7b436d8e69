#pragma once

#include "rhea/framework/checkpoint/safetensors.h"
#include "rhea/framework/hugging_face/converter.h"

namespace rhea {

/// The tensors in a Hugging Face folder. Several layouts on disk mean the same to transformers, and this shows them all
/// in the one that it saves by default, with quantized ones widened. All failures are InputErrors.
class HfWeights {
 public:
  static constexpr const char* kEmbedding = "model.embed_tokens.weight";
  static constexpr const char* kHead = "lm_head.weight";

  /// A tensor of a file, or one that is worked out from some.
  struct Source {
    std::string label;  ///< Its file and name.
    std::string dtype;  ///< As safetensors names it.
    Shape shape;
    std::function<Tensor(const Box&)> read;
    bool is_part = false;  ///< Whether it is only some rows of a tensor of theirs.
  };

  /// Whether the folder has a file of weights, or an index of several. `config` is its config.json.
  static bool are_in(const fs::path& folder, const Json& config);

  HfWeights(const fs::path& folder, const HfConverter& converter);

  /// Null if there is none, or if it has been taken.
  const Source* find(const std::string& name) const;

  /// Marks the tensor as used.
  Source take(const std::string& name);

  /// Throws if a tensor has not been taken, unless it is optional. Returns the names of those.
  Strings left_over() const;

  const Json& config() const { return config_; }

  HfConverter::Storage storage_of(const std::string& name) const { return converter_.storage(name, config_); }

 private:
  std::string stored_name(const std::string& name) const;
  void add(const std::string& name, Source source);
  void add_parts(const std::string& name, const Source& whole, const Shape& part_rows);

  fs::path folder_;
  const HfConverter& converter_;
  Json config_;
  std::map<std::string, Source> sources_;
};

}  // namespace rhea
