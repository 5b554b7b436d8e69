#pragma once

#include "rhea/framework/base/file.h"
#include "rhea/framework/checkpoint/format/safetensors_header.h"
#include "rhea/framework/distributed/sharded_tensor.h"

namespace rhea {

TensorType type_of(at::ScalarType dtype, Shape shape);
at::ScalarType dtype_of(const TensorType& type);

/// Of a contiguous tensor on the host.
inline std::string_view bytes_in(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// Reads parts of a file's tensors. It keeps the file open, so a running job may remove it meanwhile.
class SafetensorsReader {
 public:
  /// Throws InputError, naming the file.
  explicit SafetensorsReader(File file);
  explicit SafetensorsReader(const fs::path& path) : SafetensorsReader(File::open(path)) {}
  virtual ~SafetensorsReader() = default;

  const fs::path& path() const { return file_.path(); }
  const std::map<std::string, TensorEntry>& entries() const { return entries_; }
  uint32_t header_crc() const { return header_crc_; }

  /// On the host. It reads only the indices of axis 0 that the box has.
  Tensor read(const std::string& name, const Box& box) const;
  Tensor read(const std::string& name) const;

  /// The same into a tensor of the box's shape, on any device. Where the layouts agree, the bytes are never copied.
  void read_into(const Tensor& target, const std::string& name, const Box& box) const;

  /// Throws InputError if there is no such tensor.
  const TensorEntry& entry(const std::string& name) const;

 protected:
  /// Fills `bytes` with those of a tensor from `begin` on.
  virtual void read_bytes(const std::string& name, int64_t begin, std::span<char> bytes) const;

 private:
  File file_;
  std::map<std::string, TensorEntry> entries_;
  uint32_t header_crc_;
};

/// Writes a new file durably, asking for one tensor at a time.
void write_safetensors(const fs::path& path, const TensorTypes& types, const std::function<Tensor(size_t)>& tensor_at);

}  // namespace rhea
