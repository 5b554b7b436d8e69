#include "rhea/framework/checkpoint/writer.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace rhea {
namespace {

constexpr int64_t kChunk = 16 * kChecksumBlock;  // A power of two, to which the pinned allocator would round up.

Manifest::Entry entry_for(const ShardedTensor& tensor) {
  Manifest::Entry entry{type_of(tensor.local().scalar_type(), tensor.global_shape())};
  const Placement& placement = tensor.layout().placement();
  entry.first_rank = placement.pp.stride() * placement.ranks[0];
  for (const Cut& cut : tensor.layout().cuts()) {
    if (cut.mesh.size() > 1) entry.splits.push_back({cut.axis, cut.mesh.size(), cut.mesh.stride()});
  }
  return entry;
}

std::vector<ShardPiece> blank_host_copy(std::vector<ShardPiece> pieces) {
  for (ShardPiece& piece : pieces) {
    for (Tensor& chunk : piece.chunks) {
      const c10::DeviceGuard guard(chunk.device());
      chunk = at::empty(chunk.sizes(), at::TensorOptions(at::kByte).pinned_memory(chunk.is_cuda()));
    }
  }
  return pieces;
}

}  // namespace

CheckpointWriter::CheckpointWriter(const State& state, CheckpointFolder folder, World& world, bool in_background)
    : folder_(std::move(folder)), world_(world), in_background_(in_background) {
  for (const auto& [name, tensor] : state) {
    entries_[name] = entry_for(tensor);
    const Tensor& local = tensor.local();
    if (local.numel() == 0 || std::ranges::count(tensor.layout().first_holders(), world.launch().rank) == 0) continue;
    live_.push_back(
        {name, type_of(local.scalar_type(), local.sizes().vec()), local.view(-1).view(at::kByte).split(kChunk)});
  }
  if (in_background) copy_ = blank_host_copy(live_);  // Now, because pinning takes seconds.
}

void CheckpointWriter::save(Manifest manifest, int64_t keep_latest) {
  wait();
  manifest.tensors = entries_;
  if (!in_background_) return write(std::move(manifest), live_, keep_latest);
  take_copy();
  pending_ = std::async(std::launch::async, [=, this] { write(manifest, copy_, keep_latest); });
}

void CheckpointWriter::wait() {
  if (pending_.valid()) pending_.get();
}

void CheckpointWriter::poll() {
  if (pending_.valid() && pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

void CheckpointWriter::take_copy() {
  for (size_t i = 0; i < live_.size(); ++i) {
    for (size_t j = 0; j < live_[i].chunks.size(); ++j)
      copy_[i].chunks[j].copy_(live_[i].chunks[j], /*non_blocking=*/true);
  }
  const auto on_gpu = std::ranges::find_if(live_, [](const ShardPiece& piece) { return piece.chunks[0].is_cuda(); });
  if (on_gpu != live_.end()) c10::impl::VirtualGuardImpl(at::kCUDA).getStream(on_gpu->chunks[0].device()).synchronize();
}

void CheckpointWriter::write(Manifest manifest, const std::vector<ShardPiece>& pieces, int64_t keep_latest) const {
  const int rank = world_.launch().rank;
  const int64_t step = manifest.progress.step;
  const fs::path target = folder_.unfinished(step);
  try {
    world_.on_rank_0([&] { fs::create_directories(target); });
    Manifest::Shard own;
    world_.agree([&] { own = write_shard(target / Manifest::shard_name(rank), pieces); });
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
