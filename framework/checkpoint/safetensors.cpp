#include "rhea/framework/checkpoint/safetensors.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/crc32c.h"

namespace rhea {
namespace {

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 9> kDtypes{{{"F32", at::kFloat},
                                                                              {"BF16", at::kBFloat16},
                                                                              {"F16", at::kHalf},
                                                                              {"F64", at::kDouble},
                                                                              {"I32", at::kInt},
                                                                              {"I64", at::kLong},
                                                                              {"U8", at::kByte},
                                                                              {"F8_E4M3", at::kFloat8_e4m3fn},
                                                                              {"BOOL", at::kBool}}};

}  // namespace

TensorType type_of(at::ScalarType dtype, Shape shape) {
  for (const auto& [name, candidate] : kDtypes) {
    if (candidate == dtype) return {std::string(name), std::move(shape)};
  }
  throw Error("tensors of dtype ", dtype, " cannot be saved");
}

at::ScalarType dtype_of(const TensorType& type) {
  for (const auto& [name, dtype] : kDtypes) {
    if (name == type.dtype) return dtype;
  }
  throw InputError("rhea does not read tensors of dtype ", type.dtype);
}

SafetensorsReader::SafetensorsReader(const fs::path& path) : file_(File::open(path)) {
  naming_source(path, [&] {
    const std::string header = file_.read(0, safetensors_header_size(file_.read(0, sizeof(uint64_t)), file_.size()));
    entries_ = parse_safetensors_header(header, file_.size());
    header_crc_ = crc32c(header);
  });
}

const TensorEntry& SafetensorsReader::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw InputError(path().string(), " lacks the tensor ", name);
  return found->second;
}

Tensor SafetensorsReader::read(const std::string& name, const Box& box) const {
  const TensorType& type = entry(name).type;
  const at::ScalarType dtype = naming_source(path(), [&] { return dtype_of(type); });
  if (box.numel() == 0) return at::empty(box.sizes, dtype);
  if (type.shape.empty()) return read_bytes(name, 0, type.bytes()).view(dtype).squeeze();
  const int64_t row_bytes = type.bytes() / type.shape[0];
  Shape shape = type.shape;
  shape[0] = box.sizes[0];
  Box within = box;
  within.offsets[0] = 0;
  const int64_t begin = box.offsets[0] * row_bytes;
  return within.of(read_bytes(name, begin, begin + shape[0] * row_bytes).view(dtype).view(shape));
}

Tensor SafetensorsReader::read(const std::string& name) const { return read(name, Box::whole(entry(name).type.shape)); }

Tensor SafetensorsReader::read_bytes(const std::string& name, int64_t begin, int64_t end) const {
  Tensor bytes = at::empty({end - begin}, at::kByte);
  file_.read(entry(name).offset + begin, {static_cast<char*>(bytes.data_ptr()), bytes.nbytes()});
  return bytes;
}

void write_safetensors(const fs::path& path, const TensorTypes& types, const std::function<Tensor(size_t)>& tensor_at) {
  const File file = File::create(path);
  file.write(format_safetensors_header(types));
  for (size_t i = 0; i < types.size(); ++i) {
    const auto& [name, type] = types[i];
    const Tensor tensor = tensor_at(i).to(at::kCPU, dtype_of(type)).contiguous();
    if (tensor.sizes() != type.shape) throw Error(name, " has the shape ", tensor.sizes(), ", unlike its header");
    file.write(bytes_in(tensor));
  }
  file.sync();
}

}  // namespace rhea
