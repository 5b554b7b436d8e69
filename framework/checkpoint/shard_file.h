// One rank's file in a checkpoint: safetensors whose last tensor has a checksum for each block of the others. Blocks
// let a rank verify the part that it needs without reading the rest.
#pragma once

#include "rhea/framework/checkpoint/format/manifest.h"
#include "rhea/framework/checkpoint/safetensors.h"

namespace rhea {

constexpr int64_t kChecksumBlock = 1 << 22;

/// chunks_of(i) gives the bytes of tensor i, on any device. All its chunks but the last are whole blocks.
Manifest::Shard write_shard(const fs::path& path, TensorTypes types, const std::function<Tensors(size_t)>& chunks_of);

/// Throws InputError, naming the file, when anything that it reads is damaged.
class ShardReader final : public SafetensorsReader {
 public:
  ShardReader(File file, const Manifest::Shard& expected);

 private:
  void read_bytes(const std::string& name, int64_t begin, std::span<char> bytes) const override;

  std::map<std::string, std::string> checksums_;
};

}  // namespace rhea
