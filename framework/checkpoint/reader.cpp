#include "rhea/framework/checkpoint/reader.h"

#include <ATen/ATen.h>

namespace rhea {
namespace {

constexpr int64_t kLargestManifest = 1 << 28;

/// The part of a tensor that one rank saved.
struct SavedPiece {
  int64_t rank;
  Box box;
};

/// Applies the splits in turn, and follows only the runs that reach into `wanted`, so thousands of shards cost no time.
std::vector<SavedPiece> pieces_within(const Manifest::Entry& entry, const Box& wanted) {
  std::vector<SavedPiece> pieces{{entry.first_rank, Box::whole(entry.type.shape)}};
  if (wanted.numel() == 0) return {};
  for (const auto& [axis, parts, stride] : entry.splits) {
    for (const SavedPiece& outer : std::exchange(pieces, {})) {
      const int64_t size = outer.box.sizes[axis];
      const int64_t run = std::max<int64_t>(ceil_div(size, parts), 1);
      const int64_t begin = wanted.offsets[axis] - outer.box.offsets[axis];
      const int64_t end = std::min(begin + wanted.sizes[axis], size);
      for (int64_t part = std::max<int64_t>(begin, 0) / run; part * run < end; ++part) {
        SavedPiece& piece = pieces.emplace_back(outer);
        piece.rank += part * stride;
        piece.box.offsets[axis] += part * run;
        piece.box.sizes[axis] = std::min(run, size - part * run);
      }
    }
  }
  return pieces;
}

}  // namespace

CheckpointReader::CheckpointReader(fs::path folder, Shards checked) : folder_(std::move(folder)) {
  const std::string text = read_text(folder_ / Manifest::kFileName, kLargestManifest);
  try {
    manifest_ = Manifest::parse(text);
  } catch (const CheckpointMisfit& error) {
    throw CheckpointMisfit(folder_.string(), "/", error.what());
  } catch (const InputError& error) {
    throw InputError(folder_.string(), "/", error.what());
  }
  for (int64_t rank = 0; checked == Shards::kAll && rank < std::ssize(manifest_.shards); ++rank) require_whole(rank);
}

void CheckpointReader::require_whole(int64_t rank) const {
  const fs::path path = folder_ / Manifest::shard_name(rank);
  std::error_code problem;
  const auto size = static_cast<int64_t>(fs::file_size(path, problem));
  if (problem) throw InputError("cannot read ", quote(path.string()), ": ", problem.message());
  if (size == manifest_.shards.at(rank).bytes) return;
  throw InputError(path.string(), " is cut short or damaged: it has ", with_commas(size), " bytes, and was saved with ",
                   with_commas(manifest_.shards[rank].bytes));
}

const Value& CheckpointReader::config() const {
  if (!config_) config_ = parse_resolved(manifest_.config, folder_);
  return *config_;
}

bool CheckpointReader::holds(const std::string& prefix) const {
  const auto first = manifest_.tensors.lower_bound(prefix);
  return first != manifest_.tensors.end() && first->first.starts_with(prefix);
}

const ShardReader& CheckpointReader::shard(int64_t rank) {
  if (!shards_.contains(rank)) require_whole(rank);
  return shards_.try_emplace(rank, folder_ / Manifest::shard_name(rank), manifest_.shards.at(rank)).first->second;
}

void CheckpointReader::read(const std::string& name, const Box& box, const Tensor& target) {
  int64_t filled = 0;
  for (const auto& [rank, piece] : pieces_within(manifest_.tensors.at(name), box)) {
    const Box common = piece.intersection(box);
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

std::string CheckpointReader::evaluated_name(const std::string& name) const {
  const std::string other = kEvaluatedPrefix + name.substr(kModelPrefix.size());
  return manifest_.tensors.contains(other) ? other : name;
}

void CheckpointReader::load_evaluated_model(const Module& model) {
  load_model(model);
  for (const Parameter* parameter : model.parameters()) {
    const std::string name = evaluated_name(kModelPrefix + parameter->name);
    if (name.starts_with(kModelPrefix)) continue;
    read(name, parameter->layout().box(), parameter->master.local());
    parameter->refresh();
  }
}

}  // namespace rhea
