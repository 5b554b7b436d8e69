#include "rhea/framework/checkpoint/safetensors.h"

#include <ATen/ATen.h>
#include <sys/mman.h>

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

/// Faulting in new memory 4 KiB at a time takes longer than reading a cached file into it. It is only a hint.
void prefer_huge_pages(std::span<char> bytes) {
  constexpr size_t kHugePage = 2 << 20;
  void* first = bytes.data();
  size_t size = bytes.size();
  if (std::align(kHugePage, kHugePage, first, size) != nullptr)
    madvise(first, size / kHugePage * kHugePage, MADV_HUGEPAGE);
}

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

SafetensorsReader::SafetensorsReader(File file) : file_(std::move(file)) {
  naming_source(path(), [&] {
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
  Tensor values = at::empty(box.sizes, naming_source(path(), [&] { return dtype_of(entry(name).type); }));
  read_into(values, name, box);
  return values;
}

Tensor SafetensorsReader::read(const std::string& name) const { return read(name, Box::whole(entry(name).type.shape)); }

void SafetensorsReader::read_into(const Tensor& target, const std::string& name, const Box& box) const {
  if (box.numel() == 0) return;
  const TensorType& type = entry(name).type;
  const at::ScalarType dtype = naming_source(path(), [&] { return dtype_of(type); });
  Box rows = Box::whole(type.shape);
  if (!type.shape.empty()) std::tie(rows.offsets[0], rows.sizes[0]) = std::pair(box.offsets[0], box.sizes[0]);
  const bool is_direct =
      target.is_cpu() && target.is_contiguous() && target.scalar_type() == dtype && rows.numel() == box.numel();
  const Tensor buffer = is_direct ? target : at::empty(rows.sizes, dtype);
  const std::span<char> bytes(static_cast<char*>(buffer.data_ptr()), buffer.nbytes());
  prefer_huge_pages(bytes);
  read_bytes(name, type.shape.empty() ? 0 : rows.offsets[0] * (type.bytes() / type.shape[0]), bytes);
  if (!is_direct) target.copy_(box.relative_to(rows).of(buffer));
}

void SafetensorsReader::read_bytes(const std::string& name, int64_t begin, std::span<char> bytes) const {
  file_.read(entry(name).offset + begin, bytes);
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
