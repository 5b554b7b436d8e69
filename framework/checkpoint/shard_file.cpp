#include "rhea/framework/checkpoint/shard_file.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/base/crc32c.h"

namespace rhea {
namespace {

constexpr const char* kTable = "crc32c";

std::string checksums_of(std::string_view bytes) {
  std::string table;
  for (size_t i = 0; i < bytes.size(); i += kChecksumBlock) table += to_bytes(crc32c(bytes.substr(i, kChecksumBlock)));
  return table;
}

int64_t table_bytes(int64_t tensor_bytes) { return 4 * ceil_div(tensor_bytes, kChecksumBlock); }

}  // namespace

Manifest::Shard write_shard(const fs::path& path, const std::vector<ShardPiece>& pieces) {
  TensorTypes types;
  int64_t table_size = 0;
  for (const ShardPiece& piece : pieces) {
    types.emplace_back(piece.name, piece.type);
    table_size += table_bytes(piece.type.bytes());
  }
  types.emplace_back(kTable, type_of(at::kByte, {table_size}));
  const std::string header = format_safetensors_header(types);

  const File file = File::create(path);
  file.write(header);
  std::map<std::string, std::string> by_name;
  for (const ShardPiece& piece : pieces) {
    for (const Tensor& chunk : piece.chunks) {
      const Tensor host = chunk.cpu();
      by_name[piece.name] += checksums_of(bytes_in(host));
      file.write(bytes_in(host));
    }
  }
  std::string table;
  for (const auto& entry : by_name) table += entry.second;
  file.write(table);
  file.sync();
  return {file.size(), crc32c(header), crc32c(table)};
}

ShardReader::ShardReader(const fs::path& path, const Manifest::Shard& expected) : SafetensorsReader(path) {
  const auto damaged = [&] { return InputError(path.string(), " is damaged, or from another checkpoint"); };
  if (header_crc() != expected.header_crc) throw damaged();
  const Tensor table = SafetensorsReader::read_bytes(kTable, 0, entry(kTable).type.bytes());
  if (crc32c(bytes_in(table)) != expected.table_crc) throw damaged();
  int64_t place = 0;
  for (const auto& [name, entry] : entries()) {
    if (name == kTable) continue;
    checksums_[name] = table.slice(0, place, place + table_bytes(entry.type.bytes()));
    place += table_bytes(entry.type.bytes());
  }
  if (place != table.numel()) throw damaged();
}

Tensor ShardReader::read_bytes(const std::string& name, int64_t begin, int64_t end) const {
  const int64_t first = begin / kChecksumBlock * kChecksumBlock;
  const int64_t last = std::min(round_up(end, kChecksumBlock), entry(name).type.bytes());
  const Tensor blocks = SafetensorsReader::read_bytes(name, first, last);
  if (!bytes_in(checksums_.at(name)).substr(table_bytes(first)).starts_with(checksums_of(bytes_in(blocks))))
    throw InputError(path().string(), " is damaged: the checksum of ", name, " does not match");
  return blocks.slice(0, begin - first, end - first);
}

}  // namespace rhea
