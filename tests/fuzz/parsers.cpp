#include "fuzz/parsers.h"

#include "rhea/framework/checkpoint/format/manifest.h"
#include "rhea/framework/checkpoint/format/pickle.h"
#include "rhea/framework/data/token_format.h"
#include "support/token_files.h"

namespace rhea::test {
namespace {

using Random = std::mt19937_64;

int draw(Random& random, int bound) { return static_cast<int>(random() % bound); }

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

void require_inside(const TokenLayout& layout, int64_t size) {
  require(layout.width >= 1 && layout.width <= 8 && layout.offset >= 0 && layout.count >= 0, "a sane layout");
  require(layout.count <= (size - layout.offset) / layout.width, "tokens inside the file");
  require(layout.mask_offset == 0 || layout.count <= 8 * (size - layout.mask_offset), "a mask inside the file");
}

std::string valid_tokens(Random& random) {
  const int count = draw(random, 40);
  const std::string wide(4 * count, 'x');
  const std::array files{llm_c_header(20240520, 1, 2 * count) + wide, llm_c_header(20240801, 7, count) + wide,
                         llmq_header(1, count, false) + wide,
                         llmq_header(2, count, true) + wide + std::string((count + 7) / 8, 'm')};
  return files.at(draw(random, files.size()));
}

void check_tokens(std::string_view bytes) {
  require_inside(locate_tokens(bytes, ".bin", TokenFormat::kAuto), std::ssize(bytes));
}

std::string valid_npy(Random& random) {
  const int width = 1 << draw(random, 4);
  const int rows = draw(random, 9);
  return npy_header(str("{'descr': '<", "iu"[draw(random, 2)], width, "', 'fortran_order': False, 'shape': (", rows,
                        ", 3), }")) +
         std::string(3 * rows * width, 'x');
}

void check_npy(std::string_view bytes) {
  require_inside(locate_tokens(bytes, ".npy", TokenFormat::kAuto), std::ssize(bytes));
}

/// The .bin file's size, and then the index.
std::string valid_index(Random& random) {
  std::vector<int32_t> lengths(draw(random, 6));
  int64_t tokens = 0;
  for (int32_t& length : lengths) tokens += length = draw(random, 1000);
  return to_bytes(2 * tokens) + megatron_index(8, 2, lengths);
}

void check_index(std::string_view bytes) {
  const int64_t size = read_at<int64_t>(bytes, 0) & INT64_MAX;
  require_inside(locate_indexed_tokens(bytes.substr(sizeof(size)), size), size);
}

TensorType random_type(Random& random) {
  TensorType type{std::array{"F32", "BF16", "U8", "I64"}.at(draw(random, 4))};
  for (int axes = 1 + draw(random, 3); axes > 0; --axes) type.shape.push_back(draw(random, 4));
  return type;
}

std::string valid_safetensors(Random& random) {
  TensorTypes types;
  std::string data;
  for (int count = draw(random, 4); count > 0; --count)
    data.append(types.emplace_back(str("t\"", count), random_type(random)).second.bytes(), 'x');
  return format_safetensors_header(types) + data;
}

void check_safetensors(std::string_view bytes) {
  for (const auto& [name, entry] : parse_safetensors_header(bytes, std::ssize(bytes)))
    require(entry.offset >= 8 && entry.type.bytes() <= std::ssize(bytes) - entry.offset, "tensors inside the file");
}

std::string valid_manifest(Random& random) {
  Manifest manifest{{draw(random, 99), draw(random, 999), draw(random, 9999)}, "model: {}\n"};
  manifest.shards.resize(4, {1000, draw(random, 99), draw(random, 99)});
  for (int count = draw(random, 4); count > 0; --count)
    manifest.tensors[str("t", count)] = {random_type(random), {{0, 1 + draw(random, 2), 1}, {0, 2, 2}}};
  return manifest.to_json();
}

/// With a fresh checksum, since otherwise no change would get past it.
void check_manifest(std::string_view bytes) {
  Json content = parse_json(bytes);
  if (!content.is_object()) throw InputError("not a map");
  content.erase("crc32c");
  const Manifest manifest = Manifest::parse(seal_manifest(content));
  require(Manifest::parse(manifest.to_json()).to_json() == manifest.to_json(), "a round trip");
  for (const auto& [name, entry] : manifest.tensors) {
    int64_t last_rank = 0;
    for (const auto& [axis, parts, stride] : entry.splits) {
      require(axis < std::ssize(entry.type.shape) && parts > 0 && stride > 0, "sane splits");
      last_rank += (parts - 1) * stride;
    }
    require(last_rank < std::ssize(manifest.shards), "pieces in shards that exist");
  }
}

/// OrderedDict(key=(n, key)), with the key taken from the memo.
std::string valid_pickle(Random& random) {
  return str("\x80\x02", "ccollections\nOrderedDict\n)R(X", to_bytes(uint32_t{3}), "keyq\x01M",
             to_bytes(static_cast<uint16_t>(draw(random, 999))), "h\x01\x86u.");
}

void check_pickle(std::string_view bytes) {
  const Pickle pickle(bytes);
  require(pickle.root().numbers().size() == pickle.root().items.size(), "items that exist");
}

}  // namespace

const std::map<std::string, Parser>& parsers() {
  static const std::map<std::string, Parser> all{
      {"tokens", {valid_tokens, check_tokens}}, {"npy", {valid_npy, check_npy}},
      {"idx", {valid_index, check_index}},      {"safetensors", {valid_safetensors, check_safetensors}},
      {"pickle", {valid_pickle, check_pickle}}, {"manifest", {valid_manifest, check_manifest}}};
  return all;
}

}  // namespace rhea::test
