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

bool trusts_remote_code(const Value& config) {
  const Value* trust = config.at("model").find("trust_remote_code");
  return trust != nullptr && trust->text == "true";
}

void require_trust(const Value& saved_config, bool is_given) {
  if (is_given || !trusts_remote_code(saved_config)) return;
  throw InputError("the checkpoint's model runs code from its own folder. To allow that, set model.name: ", kAnyFamily,
                   " and model.trust_remote_code: true.");
}

std::unique_ptr<HfConverter> hf_converter_for(const std::string& model_name) {
  if (model_name == kAnyFamily && !python_hooks()) throw InputError(needs_python(str("model.name: ", kAnyFamily)));
  if (std::ranges::count(convertible_models(), model_name) == 0)
    throw InputError("the model ", model_name, " has no Hugging Face form; these do: ", join(convertible_models()));
  return hf_converters().make(model_name);
}

}  // namespace rhea
