#include "rhea/framework/hugging_face/converter.h"

namespace rhea {

Registry<HfConverter>& hf_converters() {
  static Registry<HfConverter> registry("Hugging Face converter");
  return registry;
}

std::unique_ptr<HfConverter> hf_converter_for(const std::string& model_name) {
  if (std::ranges::count(hf_converters().names(), model_name) == 0)
    throw InputError("the model ", model_name, " has no Hugging Face form; these do: ", join(hf_converters().names()));
  return hf_converters().make(model_name);
}

}  // namespace rhea
