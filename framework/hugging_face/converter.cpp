#include "rhea/framework/hugging_face/converter.h"

#include "rhea/framework/nn/model.h"

namespace rhea {

Registry<HfConverter>& hf_converters() {
  static Registry<HfConverter> registry("Hugging Face converter");
  return registry;
}

Strings convertible_models() {
  Strings names = hf_converters().names();
  std::erase_if(names, [](const std::string& name) {
    return model_registry().is_users(name) && !hf_converters().is_users(name);
  });
  return names;
}

std::unique_ptr<HfConverter> hf_converter_for(const std::string& model_name) {
  if (model_name == kAnyFamily && !python_hooks()) throw InputError(needs_python(str("model.name: ", kAnyFamily)));
  if (std::ranges::count(convertible_models(), model_name) == 0)
    throw InputError("the model ", model_name, " has no Hugging Face form; these do: ", join(convertible_models()));
  return hf_converters().make(model_name);
}

}  // namespace rhea
