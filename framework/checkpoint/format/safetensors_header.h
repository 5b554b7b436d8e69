// The header of a safetensors file: a 64-bit length, and that much JSON. Free of LibTorch, so that it fuzzes quickly.
#pragma once

#include <map>

#include "rhea/framework/base/json.h"

namespace rhea {

struct TensorType {
  std::string dtype;  ///< Such as "BF16".
  std::vector<int64_t> shape;

  /// From a map with "dtype" and "shape". Throws InputError if the tensor would have more than `most_bytes`.
  static TensorType parse(const Json& entry, int64_t most_bytes);

  int64_t bytes() const;
  bool operator==(const TensorType&) const = default;
};

struct TensorEntry {
  TensorType type;
  int64_t offset;  ///< In the file.
};

using TensorTypes = std::vector<std::pair<std::string, TensorType>>;

/// The header's size, length included, from the file's first bytes. Throws InputError if it is absurd.
int64_t safetensors_header_size(std::string_view start, int64_t file_size);

/// `start` holds at least the header. Throws InputError unless the tensors fill the rest of the file exactly.
std::map<std::string, TensorEntry> parse_safetensors_header(std::string_view start, int64_t file_size);

/// For tensors that follow in this order.
std::string format_safetensors_header(const TensorTypes& tensors);

}  // namespace rhea
