#include "rhea/framework/checkpoint/shard_file.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <future>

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

Manifest::Shard write_shard(const fs::path& path, TensorTypes types, const std::function<Tensors(size_t)>& chunks_of) {
  int64_t table_size = 0;
  for (const auto& [name, type] : types) table_size += table_bytes(type.bytes());
  types.emplace_back(kTable, type_of(at::kByte, {table_size}));
  const std::string header = format_safetensors_header(types);

  const File file = File::create(path);
  file.write(header);
  std::map<std::string, std::string> by_name;
  for (size_t i = 0; i + 1 < types.size(); ++i) {
    for (const Tensor& chunk : chunks_of(i)) {
      const Tensor host = chunk.cpu();
      by_name[types[i].first] += checksums_of(bytes_in(host));
      file.write(bytes_in(host));
    }
  }
  std::string table;
  for (const auto& entry : by_name) table += entry.second;
  file.write(table);
  file.sync();
  return {file.size(), crc32c(header), crc32c(table)};
}

ShardReader::ShardReader(File file, const Manifest::Shard& expected) : SafetensorsReader(std::move(file)) {
  const auto damaged = [&] { return InputError(path().string(), " is damaged, or from another checkpoint"); };
  if (header_crc() != expected.header_crc) throw damaged();
  std::string table(entry(kTable).type.bytes(), '\0');
  SafetensorsReader::read_bytes(kTable, 0, table);
  if (crc32c(table) != expected.table_crc) throw damaged();
  int64_t place = 0;
  for (const auto& [name, entry] : entries()) {
    if (name == kTable) continue;
    checksums_[name] = table.substr(std::min(place, std::ssize(table)), table_bytes(entry.type.bytes()));
    place += table_bytes(entry.type.bytes());
  }
  if (place != std::ssize(table)) throw damaged();
  checksums_[kTable] = checksums_of(table);
}

// Each block is checked while it is still in the cache. One that is wanted only in part is read whole, on the side.
void ShardReader::read_bytes(const std::string& name, int64_t begin, std::span<char> bytes) const {
  const int64_t end = begin + std::ssize(bytes);
  const auto read_block = [&](int64_t first) {
    const int64_t last = std::min(first + kChecksumBlock, entry(name).type.bytes());
    std::string aside(first < begin || last > end ? last - first : 0, '\0');
    const std::span<char> block = aside.empty() ? bytes.subspan(first - begin, last - first) : std::span(aside);
    SafetensorsReader::read_bytes(name, first, block);
    if (checksums_.at(name).compare(table_bytes(first), 4, checksums_of({block.data(), block.size()})) != 0)
      throw InputError(path().string(), " is damaged: the checksum of ", name, " does not match");
    const int64_t from = std::max(first, begin);
    if (!aside.empty()) aside.copy(&bytes[from - begin], std::min(last, end) - from, from - first);
  };
  const int64_t first_block = begin / kChecksumBlock;
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), ceil_div(end, kChecksumBlock) - first_block);
  const auto read_share = [&](int64_t thread) {
    for (int64_t first = (first_block + thread) * kChecksumBlock; first < end; first += threads * kChecksumBlock)
      read_block(first);
  };
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < threads; ++thread)
    others.push_back(std::async(std::launch::async, read_share, thread));
  read_share(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace rhea
