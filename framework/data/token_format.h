// Finds the tokens in the bytes of a file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace rhea {

enum class TokenFormat : uint8_t { kAuto, kText, kLlmC, kLlmq, kNpy, kUint16, kUint32 };

/// Little-endian integers, which lie wholly inside the file.
struct TokenLayout {
  int64_t offset, count;
  int width;
  bool is_signed = false, is_text = false;
  int64_t mask_offset = 0;  ///< If not 0: a bit for each token, low bit first, set if what follows it is predicted.
};

/// The first bytes of a file, with all of any header, and the size of the whole.
struct FileStart {
  std::string_view bytes;
  int64_t size;
};

/// `extension` (such as ".bin") guides kAuto. Throws InputError if the bytes are not what they should be.
TokenLayout locate_tokens(const FileStart& file, std::string_view extension, TokenFormat format);
inline TokenLayout locate_tokens(std::string_view bytes, std::string_view extension, TokenFormat format) {
  return locate_tokens(FileStart{bytes, std::ssize(bytes)}, extension, format);
}

/// Gives `count` bytes of a file from `offset` on.
using ReadBytes = std::function<std::string(int64_t offset, int64_t count)>;

/// For a Megatron .bin file of `size` bytes. It reads the ends of the index only, so that any corpus opens at once.
TokenLayout locate_indexed_tokens(const ReadBytes& read_index, int64_t index_size, int64_t size);
inline TokenLayout locate_indexed_tokens(std::string_view index, int64_t size) {
  const auto read = [&](int64_t offset, int64_t count) { return std::string(index.substr(offset, count)); };
  return locate_indexed_tokens(read, std::ssize(index), size);
}

/// A datatrove .ds file has `size` bytes of bare ids. Its index gives their `count`, and so their width.
TokenLayout locate_datatrove_tokens(int64_t count, int64_t size, TokenFormat format);

}  // namespace rhea
