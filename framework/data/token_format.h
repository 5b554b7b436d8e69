// Finds the tokens in the bytes of a file.
#pragma once

#include <cstdint>
#include <string_view>

namespace rhea {

enum class TokenFormat : uint8_t { kAuto, kText, kLlmC, kNpy, kUint16, kUint32 };

/// Little-endian integers, which lie wholly inside the file.
struct TokenLayout {
  int64_t offset, count;
  int width;
  bool is_signed = false, is_text = false;
};

/// `extension` (such as ".bin") guides kAuto. Throws InputError if the bytes are not what they should be.
TokenLayout locate_tokens(std::string_view bytes, std::string_view extension, TokenFormat format);

}  // namespace rhea
