#pragma once

#include "rhea/framework/hugging_face/converter.h"
#include "rhea/models/llama/options.h"

namespace rhea::llama {

/// Llama, Qwen2 and Qwen3. All rotate channel i with i + head_size / 2, as rhea does, so no rows are reordered.
class Converter : public HfConverter {
 public:
  Strings model_types() const override { return {"llama", "qwen2", "qwen3"}; }
  Json read_config(const Json& config) const override;
  Strings ignored_keys(const Json& config) const override;
  Json write_config(const Value& model) const override;
  std::vector<Counterpart> counterparts(const std::string& name, int64_t rows) const override;

 protected:
  /// Null and absent are alike.
  static Json value_or(const Json& map, const char* key, const Json& fallback);

  /// Adds the sizes that transformers assumes where a config.json has none.
  static Json with_defaults(const Json& config);

  /// The whole config of a dense model.
  static Json sizes_of(const Options& options);
};

}  // namespace rhea::llama
