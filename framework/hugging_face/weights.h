#pragma once

#include "rhea/framework/checkpoint/safetensors.h"

namespace rhea {

/// The tensors in a Hugging Face folder. Several layouts on disk mean the same to transformers, and this shows them all
/// in the one that it saves by default. All failures are InputErrors.
class HfWeights {
 public:
  static constexpr const char* kEmbedding = "model.embed_tokens.weight";
  static constexpr const char* kHead = "lm_head.weight";

  /// A tensor of a file or, where experts are stored stacked, some rows of one expert's matrix.
  struct Source {
    std::shared_ptr<SafetensorsReader> file;
    std::string name;
    Shape shape;
    std::optional<int64_t> expert;
    int64_t first_row = 0;

    Tensor read(const Box& box) const;
  };

  explicit HfWeights(const fs::path& folder);

  /// Null if there is none, or if it has been taken.
  const Source* find(const std::string& name) const;

  /// Marks the tensor as used.
  Source take(const std::string& name);

  void require_all_taken() const;

 private:
  void add(const std::shared_ptr<SafetensorsReader>& file, const std::string& name);

  fs::path folder_;
  std::map<std::string, Source> sources_;
};

}  // namespace rhea
