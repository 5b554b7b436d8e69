#include "rhea/framework/base/crc32c.h"

#include <array>
#include <cstring>

namespace rhea {
namespace {

constexpr auto kTable = [] {
  constexpr uint32_t kPolynomial = 0x82F63B78;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ (table[byte] % 2 * kPolynomial);
  }
  return table;
}();

#ifdef __x86_64__
/// Leaves fewer than eight bytes.
[[gnu::target("sse4.2")]] uint32_t take_words(uint32_t crc, std::string_view& bytes) {
  uint64_t state = crc;
  const size_t words = bytes.size() / sizeof(uint64_t);
  for (size_t i = 0; i < words; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[i * sizeof(word)], sizeof(word));
    state = __builtin_ia32_crc32di(state, word);
  }
  bytes.remove_prefix(words * sizeof(uint64_t));
  return static_cast<uint32_t>(state);
}
#endif

}  // namespace

uint32_t crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) crc = take_words(crc, bytes);
#endif
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[static_cast<uint8_t>(crc ^ byte)];
  return ~crc;
}

}  // namespace rhea
