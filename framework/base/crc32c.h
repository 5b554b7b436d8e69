#pragma once

#include <cstdint>
#include <string_view>

namespace rhea {

/// The Castagnoli CRC, which TensorBoard's records need and which x86 and ARM compute at the speed of memory.
uint32_t crc32c(std::string_view bytes);

}  // namespace rhea
