#include "rhea/framework/checkpoint/writer.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace rhea {
namespace {

constexpr int64_t kChunk = 16 * kChecksumBlock;  // A power of two, to which the pinned allocator would round up.

Manifest::Entry entry_for(const ShardedTensor& tensor) {
  Manifest::Entry entry{type_of(tensor.compact().decoded_dtype(), tensor.global_shape())};
  const Placement& placement = tensor.layout().placement();
  entry.first_rank = placement.pp.stride() * placement.ranks[0];
  for (const Cut& cut : tensor.layout().cuts()) {
    if (cut.mesh.size() > 1) entry.splits.push_back({cut.axis, cut.mesh.size(), cut.mesh.stride()});
  }
  return entry;
}

Tensors byte_chunks(const Tensor& tensor) { return tensor.view(-1).view(at::kByte).split(kChunk); }

Tensors byte_chunks(const kernels::CompactTensor& tensor) {
  Tensors chunks = byte_chunks(tensor.data);
  if (tensor.extra) std::ranges::copy(byte_chunks(*tensor.extra), std::back_inserter(chunks));
  return chunks;
}

Tensors blank_host_copy(Tensors chunks) {
  for (Tensor& chunk : chunks) {
    const c10::DeviceGuard guard(chunk.device());
    chunk = at::empty(chunk.sizes(), at::TensorOptions(at::kByte).pinned_memory(chunk.is_cuda()));
  }
  return chunks;
}

}  // namespace

// The host decodes, since a job that needs compact tensors has no room for that on its device.
Tensors CheckpointWriter::Piece::chunks_to_save() const {
  if (!live.extra) return chunks;
  const kernels::CompactTensor on_host{at::empty_like(live.data, at::kCPU), at::empty_like(*live.extra, at::kCPU)};
  for (size_t i = 0; const Tensor& chunk : byte_chunks(on_host)) chunk.copy_(chunks[i++]);
  return byte_chunks(on_host.decoded());
}

CheckpointWriter::CheckpointWriter(const State& state, CheckpointFolder folder, World& world, bool in_background)
    : folder_(std::move(folder)), world_(world), in_background_(in_background) {
  for (const auto& [name, tensor] : state) {
    entries_[name] = entry_for(tensor);
    const Tensor& local = tensor.local();
    if (local.numel() == 0 || std::ranges::count(tensor.layout().first_holders(), world.launch().rank) == 0) continue;
    types_.emplace_back(name, type_of(tensor.compact().decoded_dtype(), local.sizes().vec()));
    const Tensors chunks = byte_chunks(tensor.compact());
    pieces_.push_back({tensor.compact(), in_background ? blank_host_copy(chunks) : chunks});  // Pinning takes seconds.
  }
}

void CheckpointWriter::save(Manifest manifest, int64_t keep_latest) {
  wait();
  manifest.tensors = entries_;
  if (!in_background_) return write(std::move(manifest), keep_latest);
  take_copy();
  pending_ = std::async(std::launch::async, [=, this] { write(manifest, keep_latest); });
}

void CheckpointWriter::wait() {
  if (pending_.valid()) pending_.get();
}

void CheckpointWriter::poll() {
  if (pending_.valid() && pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

void CheckpointWriter::take_copy() {
  std::optional<at::Device> gpu;
  for (const Piece& piece : pieces_) {
    for (size_t i = 0; const Tensor& chunk : byte_chunks(piece.live))
      piece.chunks[i++].copy_(chunk, /*non_blocking=*/true);
    if (piece.live.data.is_cuda()) gpu = piece.live.data.device();
  }
  if (gpu) c10::impl::VirtualGuardImpl(at::kCUDA).getStream(*gpu).synchronize();
}

void CheckpointWriter::write(Manifest manifest, int64_t keep_latest) const {
  const int rank = world_.launch().rank;
  const int64_t step = manifest.progress.step;
  const fs::path target = folder_.unfinished(step);
  try {
    world_.on_rank_0([&] { fs::create_directories(target); });
    Manifest::Shard own;
    world_.agree([&] {
      own = write_shard(target / Manifest::shard_name(rank), types_,
                        [&](size_t i) { return pieces_[i].chunks_to_save(); });
    });
    world_.decide(str(own.bytes, " ", own.header_crc, " ", own.table_crc), [&](const Strings& reports) {
      for (const std::string& report : reports) {
        if (!fs::exists(target / Manifest::shard_name(std::ssize(manifest.shards))))
          throw Error("all ranks must share the folder ", quote(folder_.path().string()));
        Manifest::Shard& shard = manifest.shards.emplace_back();
        std::istringstream(report) >> shard.bytes >> shard.header_crc >> shard.table_crc;
      }
      write_durably(target / Manifest::kFileName, manifest.to_json());
      folder_.publish(step);
      folder_.keep_latest(keep_latest);
      return "";
    });
  } catch (const Error& error) {
    if (rank == 0) folder_.remove_unfinished();
    throw Error("step ", step, " was not saved: ", error.what(), ". Earlier checkpoints are untouched.");
  }
}

}  // namespace rhea
