// Finds the tokens in the bytes of a file.
#pragma once

#include <cstdint>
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

/// `extension` (such as ".bin") guides kAuto. Throws InputError if the bytes are not what they should be.
TokenLayout locate_tokens(std::string_view bytes, std::string_view extension, TokenFormat format);

/// For a Megatron .bin file of `size` bytes. It looks at the ends of `index` only, so that any corpus opens at once.
TokenLayout locate_indexed_tokens(std::string_view index, int64_t size);

}  // namespace rhea
