#include "rhea/framework/base/crc32c.h"

#include <array>
#include <cstring>

#ifdef __aarch64__
#include <arm_acle.h>
#include <sys/auxv.h>
#endif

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

// Both kinds of processor have an instruction for eight bytes, which a few old ones lack.
#if defined(__x86_64__)
#define RHEA_CRC_TARGET "sse4.2"
bool has_instruction() { return __builtin_cpu_supports("sse4.2"); }
[[gnu::target(RHEA_CRC_TARGET)]] uint32_t take_word(uint32_t crc, uint64_t word) {
  return static_cast<uint32_t>(__builtin_ia32_crc32di(crc, word));
}
#elif defined(__aarch64__)
#define RHEA_CRC_TARGET "+crc"
bool has_instruction() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
[[gnu::target(RHEA_CRC_TARGET)]] uint32_t take_word(uint32_t crc, uint64_t word) { return __crc32cd(crc, word); }
#endif

#ifdef RHEA_CRC_TARGET
/// Leaves fewer than eight bytes.
[[gnu::target(RHEA_CRC_TARGET)]] uint32_t take_words(uint32_t crc, std::string_view& bytes) {
  const size_t words = bytes.size() / sizeof(uint64_t);
  for (size_t i = 0; i < words; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[i * sizeof(word)], sizeof(word));
    crc = take_word(crc, word);
  }
  bytes.remove_prefix(words * sizeof(uint64_t));
  return crc;
}
#endif

}  // namespace

uint32_t crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
#ifdef RHEA_CRC_TARGET
  if (has_instruction()) crc = take_words(crc, bytes);
#endif
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[static_cast<uint8_t>(crc ^ byte)];
  return ~crc;
}

}  // namespace rhea
