#include "rhea/framework/nn/model.h"

namespace rhea {

Registry<ModelFactory>& model_registry() {
  static Registry<ModelFactory> registry("model", {"llama3", "moe"});
  return registry;
}

void ModelOptions::describe(Schema& s) {
  s.choice("name", name, model_registry().names(), "The architecture");
  factory = model_registry().make(name);
  factory->describe(s);
  s.path("hf_assets_path", hf_assets_path,
         "A folder whose tokenizer files an export takes; by default the one that was imported");
}

}  // namespace rhea
