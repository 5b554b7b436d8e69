#include "rhea/framework/checkpoint/reader.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

constexpr int64_t kLargestManifest = 1 << 28;

Layout layout_of(const Manifest::Entry& entry) {
  std::vector<Cut> cuts;
  cuts.reserve(entry.splits.size());
  for (const auto& [axis, parts, stride] : entry.splits)
    cuts.push_back({axis, Mesh("", static_cast<int>(parts), static_cast<int>(stride), 0)});
  return {entry.type.shape, cuts};
}

}  // namespace

CheckpointReader::CheckpointReader(fs::path folder) : folder_(std::move(folder)) {
  const std::string text = read_text(folder_ / Manifest::kFileName, kLargestManifest);
  try {
    manifest_ = Manifest::parse(text);
  } catch (const CheckpointMisfit& error) {
    throw CheckpointMisfit(folder_.string(), "/", error.what());
  } catch (const InputError& error) {
    throw InputError(folder_.string(), "/", error.what());
  }
  for (int64_t rank = 0; rank < std::ssize(manifest_.shards); ++rank) {
    const File file = File::open(folder_ / Manifest::shard_name(rank));
    if (file.size() == manifest_.shards[rank].bytes) continue;
    throw InputError(file.path().string(), " is cut short or damaged: it has ", with_commas(file.size()),
                     " bytes, and was saved with ", with_commas(manifest_.shards[rank].bytes));
  }
}

bool CheckpointReader::holds(const std::string& prefix) const {
  const auto first = manifest_.tensors.lower_bound(prefix);
  return first != manifest_.tensors.end() && first->first.starts_with(prefix);
}

const ShardReader& CheckpointReader::shard(int rank) {
  return shards_.try_emplace(rank, folder_ / Manifest::shard_name(rank), manifest_.shards.at(rank)).first->second;
}

void CheckpointReader::read(const std::string& name, const Box& box, const Tensor& target) {
  const Manifest::Entry& entry = manifest_.tensors.at(name);
  const Layout saved = layout_of(entry);
  int64_t filled = 0;
  for (const int offset : saved.first_holders()) {
    const int rank = static_cast<int>(entry.first_rank) + offset;
    const Box piece = saved.box_of(offset);
    const Box common = piece.intersection(box);
    if (common.numel() == 0) continue;
    if (shard(rank).entry(name).type.shape != piece.sizes)
      throw InputError(shard(rank).path().string(), " does not hold the part of ", name, " that the manifest says");
    common.relative_to(box).of(target).copy_(shard(rank).read(name, common.relative_to(piece)));
    filled += common.numel();
  }
  if (filled != box.numel()) throw InputError("the shards in ", folder_.string(), " do not cover ", name);
}

void CheckpointReader::load(const State& state, const std::string& prefix, std::string_view advice) {
  const auto misfit = [&](const auto&... words) {
    return CheckpointMisfit(folder_.string(), " ", words..., ". ", advice);
  };
  for (const auto& [name, entry] : manifest_.tensors) {
    if (name.starts_with(prefix) && !state.contains(name)) throw misfit("holds ", name, ", which this run lacks");
  }
  for (const auto& [name, tensor] : state) {
    if (!name.starts_with(prefix)) continue;
    if (!manifest_.tensors.contains(name)) throw misfit("lacks ", name);
    if (const Shape& shape = manifest_.tensors.at(name).type.shape; shape != tensor.global_shape()) {
      throw misfit("holds ", name, " with the shape ", at::IntArrayRef(shape), ", where this run has ",
                   at::IntArrayRef(tensor.global_shape()));
    }
    read(name, tensor.layout().box(), tensor.local());
  }
}

void CheckpointReader::load_model(const Module& model) {
  State state = state_of(model);
  add_replicated(state, kModelPrefix, model.buffers());  // Every rank of a pipeline has them, though one saves them.
  load(state, kModelPrefix, "Give the model the checkpoint's sizes, or use another job.dump_folder.");
  for (const Parameter* parameter : model.parameters()) parameter->refresh();
}

}  // namespace rhea
