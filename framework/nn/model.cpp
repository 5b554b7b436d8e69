#include "rhea/framework/nn/model.h"

namespace rhea {

Registry<ModelFactory>& model_registry() {
  static Registry<ModelFactory> registry("model");
  return registry;
}

void ModelOptions::describe(Schema& s) {
  s.choice("name", name, model_registry().names(), "The architecture");
  factory = model_registry().make(name);
  factory->describe(s);
}

}  // namespace rhea
