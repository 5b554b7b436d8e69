#include "rhea/framework/hugging_face/pickled.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import_read.h>

namespace rhea {

// LibTorch's unpickler builds only tensors and plain containers, so a file cannot run code through it.
std::map<std::string, HfWeights::Source> read_pickled(const fs::path& path) {
  std::map<std::string, HfWeights::Source> sources;
  try {
    caffe2::serialize::PyTorchStreamReader archive(path.string());
    const c10::IValue tensors =
        torch::jit::readArchiveAndTensors("data", "", "", std::nullopt, std::nullopt, at::kCPU, archive);
    for (const auto& entry : tensors.toGenericDict()) {
      const std::string& name = entry.key().toStringRef();
      const Tensor tensor = entry.value().toTensor().detach();
      const TensorType type = type_of(tensor.scalar_type(), tensor.sizes().vec());
      sources[name] = {str(path.string(), ": ", name), type.dtype, type.shape,
                       [tensor](const Box& box) { return box.of(tensor).clone(at::MemoryFormat::Contiguous); }};
    }
  } catch (const c10::Error&) {
    throw InputError(path.string(), " is missing or damaged, or is not a plain dict of tensors as save_pretrained ",
                     "writes it. If transformers loads the folder, this converts it: ",
                     "AutoModelForCausalLM.from_pretrained(FOLDER).save_pretrained(FOLDER)");
  }
  return sources;
}

}  // namespace rhea
