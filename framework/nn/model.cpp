#include "rhea/framework/nn/model.h"

namespace rhea {

Tensor SequentialModel::forward(const Batch& batch) {
  Residual x = before_blocks(batch);
  parts().blocks(x, batch);
  return after_blocks(x, batch);
}

Registry<ModelFactory>& model_registry() {
  static Registry<ModelFactory> registry("model");
  return registry;
}

void ModelOptions::describe(Schema& s) {
  s.choice("name", name, model_registry().names(), "The architecture");
  factory = model_registry().make(name);
  factory->describe(s);
  s.path("hf_assets_path", hf_assets_path,
         "A folder, or a name on the Hub, whose tokenizer files an export takes; by default the one that was imported");
}

std::unique_ptr<Model> ModelOptions::build(const Context& context) const {
  std::unique_ptr<Model> model = factory->build(context);
  Strings names = tensor_names(*model);
  std::ranges::sort(names);
  if (const auto twin = std::ranges::adjacent_find(names); twin != names.end()) refuse_twin_name(*twin);
  return model;
}

}  // namespace rhea
