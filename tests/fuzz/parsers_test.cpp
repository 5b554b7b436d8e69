#include "fuzz/parsers.h"

#include "rhea/framework/base/crc32c.h"
#include "rhea/framework/checkpoint/format/manifest.h"
#include "rhea/framework/data/token_format.h"
#include "support/support.h"
#include "support/token_files.h"

namespace rhea::test {
namespace {

class Parsers : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Parsers, testing::Values("tokens", "npy", "idx", "safetensors", "manifest"),
                         [](const auto& info) { return info.param; });

std::string mutated(std::string bytes, std::mt19937_64& random) {
  const Strings absurd{to_bytes(-1L), to_bytes(INT64_MAX), to_bytes(INT32_MAX), "9223372036854775807", "-1", "[", "0"};
  const size_t place = random() % std::min<size_t>(bytes.size(), random() % 2 == 0 ? 48 : SIZE_MAX);
  const std::string word = random() % 2 == 0 ? absurd[random() % absurd.size()] : to_bytes(static_cast<char>(random()));
  return bytes.replace(place, random() % 2 == 0 ? word.size() : 1, word);
}

TEST_P(Parsers, TakeValidInputRefuseItCutShortAndStayInBoundsWhateverIsChanged) {
  const Parser& parser = parsers().at(GetParam());
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const std::string valid = parser.make_valid(random);
    ASSERT_NO_THROW(parser.check(valid));
    ASSERT_THROW(parser.check(valid.substr(0, random() % (valid.size() - 1))), InputError);
    for (int round = 0; round < 50; ++round) {
      try {
        parser.check(mutated(valid, random));
      } catch (const InputError& error) {
        ASSERT_STRNE(error.what(), "");
      }
    }
  }
}

TEST(Headers, AbsurdSizesAreRefusedFromTheHeaderAlone) {
  const auto safetensors = [](const std::string& json) {
    parse_safetensors_header(to_bytes(json.size()) + json, 1000);
  };
  EXPECT_TRUE(throws([] { safetensors_header_size(to_bytes(1L << 60), INT64_MAX); }, {"header claims"}));
  EXPECT_TRUE(
      throws([&] { safetensors(R"({"w":{"dtype":"F32","shape":[4294967296,4294967296,0]}})"); }, {"\"w\"", "absurd"}));
  EXPECT_TRUE(throws([&] { safetensors(R"({"w":{"dtype":"F32","shape":[1000000000]}})"); }, {"more bytes"}));
  EXPECT_TRUE(throws([&] { safetensors(std::string(500, '[')); }, {"nested"}));
  EXPECT_TRUE(throws([] { locate_indexed_tokens(megatron_index(8, 2, {}).replace(18, 8, to_bytes(1L << 62)), 0); },
                     {"promises"}));
  EXPECT_TRUE(throws([] { locate_tokens(llmq_header(2, INT32_MAX, true), ".bin", TokenFormat::kAuto); }, {"promises"}));
  const Manifest huge{.shards = {{100}}, .tensors = {{"w", {{"F32", {1L << 40}}}}}};
  EXPECT_TRUE(throws([&] { Manifest::parse(huge.to_json()); }, {"manifest.json", "more bytes"}));
}

TEST(Headers, TheChecksumIsCastagnolis) {
  EXPECT_EQ(crc32c("123456789"), 0xE3069283);
  EXPECT_EQ(crc32c(std::string(32, '\xff')), 0x62A8AB43);  // RFC 3720, B.4.
}

}  // namespace
}  // namespace rhea::test
