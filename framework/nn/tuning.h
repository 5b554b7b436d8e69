// Which parameters of a model are trained: all of them, all but some frozen ones, or only LoRA's adapters.
#pragma once

#include <optional>

#include "rhea/framework/base/text.h"

namespace rhea {

class Schema;
class Module;

struct LoraOptions {
  int64_t rank = 0;
  std::optional<double> alpha;
  std::string pattern, base_path;

  void describe(Schema& s);

  bool is_on() const { return rank > 0; }

  /// s in W + s B A.
  double scale() const { return alpha ? *alpha / static_cast<double>(rank) : 1; }
};

struct Tuning {
  Strings frozen;  ///< training.freeze.
  LoraOptions lora;

  /// For a model that is only evaluated, which needs neither masters nor gradients.
  static Tuning for_inference(LoraOptions lora) { return {{"^"}, std::move(lora)}; }

  bool freezes(const std::string& name, bool is_adapter) const;
  bool adapts(const std::string& matrix_name) const;

  /// Throws InputError for a pattern that matches nothing in the model, and if nothing is left to train.
  void check(const Module& model) const;
};

}  // namespace rhea
