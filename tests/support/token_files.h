// The bytes of token files, as the programs that own the formats write them. Free of LibTorch, for the fuzzers.
#pragma once

#include <vector>

#include "rhea/framework/base/bytes.h"

namespace rhea::test {

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string padded_header(const std::string& start) { return start + std::string(1024 - start.size(), '\0'); }

inline std::string llm_c_header(int32_t magic, int32_t version, int32_t count) {
  return padded_header(bytes_of<int32_t>({magic, version, count}));
}

inline std::string llmq_header(int32_t version, int32_t count, bool has_mask) {
  return padded_header("BIN.TOK\n" + bytes_of<int32_t>({version, 4, count, version == 2 ? 1000 : 0, has_mask ? 1 : 0}));
}

inline std::string npy_header(const std::string& dict) {
  return std::string("\x93NUMPY\x01\x00", 8) + to_bytes(static_cast<uint16_t>(dict.size() + 1)) + dict + "\n";
}

/// Each sequence is a document.
inline std::string megatron_index(uint8_t type_code, int width, const std::vector<int32_t>& lengths) {
  std::vector<int64_t> offsets;
  std::vector<int64_t> bounds{0};
  for (int64_t end = 0; const int64_t length : lengths) {
    offsets.push_back(end);
    end += length * width;
    bounds.push_back(std::ssize(offsets));
  }
  return std::string("MMIDIDX\0\0", 9) + to_bytes<uint64_t>(1) + to_bytes(type_code) + to_bytes(lengths.size()) +
         to_bytes(bounds.size()) + bytes_of(lengths) + bytes_of(offsets) + bytes_of(bounds);
}

}  // namespace rhea::test
