#include "rhea/framework/checkpoint/reader.h"

#include <ATen/ATen.h>

#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/data/documents.h"
#include "rhea/framework/data/source.h"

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
  for (int64_t rank = 0; checked == Shards::kAll && rank < std::ssize(manifest_.shards); ++rank)
    unread_.emplace(rank, open_shard(rank));
}

File CheckpointReader::open_shard(int64_t rank) const {
  const fs::path path = folder_ / Manifest::shard_name(rank);
  File file = File::open(path);
  const int64_t size = file.size();
  if (size == manifest_.shards.at(rank).bytes) return file;
  throw InputError(path.string(), " is cut short or damaged: it has ", with_commas(size), " bytes, and was saved with ",
                   with_commas(manifest_.shards[rank].bytes));
}

const Value& CheckpointReader::config() const {
  if (!config_) config_ = parse_resolved(manifest_.config, folder_);
  return *config_;
}

// An older checkpoint does not say, so its config leads to the data's first folder.
DataTokenizer CheckpointReader::data_tokenizer() const {
  if (manifest_.tokenizer) return *manifest_.tokenizer;
  DataTokenizer tokenizer;
  const Value& training = config().at("training");
  if (const auto parts = Schema::read_known<DataOptions>(training).parts; !parts.empty()) {
    const fs::path first = parts[0].paths.at(0);
    const auto record =
        TokenizerRecord::read(fs::is_directory(first) ? (first / "").parent_path() : first.parent_path());
    if (record) tokenizer.add(*record);
  }
  if (const auto separator = Schema::read_known<DocumentOptions>(training).separator) tokenizer.end_ids = {*separator};
  return tokenizer;
}

bool CheckpointReader::holds(const std::string& prefix) const {
  const auto first = manifest_.tensors.lower_bound(prefix);
  return first != manifest_.tensors.end() && first->first.starts_with(prefix);
}

const ShardReader& CheckpointReader::shard(int64_t rank) {
  if (const auto found = shards_.find(rank); found != shards_.end()) return found->second;
  auto held = unread_.extract(rank);
  return shards_.try_emplace(rank, held ? std::move(held.mapped()) : open_shard(rank), manifest_.shards.at(rank))
      .first->second;
}

void CheckpointReader::verify() {
  for (int64_t rank = 0; rank < std::ssize(manifest_.shards); ++rank) {
    for (const auto& entry : shard(rank).entries()) shard(rank).read(entry.first);
  }
}

void CheckpointReader::read(const std::string& name, const Box& box, const Tensor& target) {
  int64_t filled = 0;
  for (const auto& [rank, piece] : pieces_within(manifest_.tensors.at(name), box)) {
    const Box common = piece.intersection(box);
    if (shard(rank).entry(name).type.shape != piece.sizes)
      throw InputError(shard(rank).path().string(), " does not hold the part of ", name, " that the manifest says");
    shard(rank).read_into(common.relative_to(box).of(target), name, common.relative_to(piece));
    filled += common.numel();
  }
  if (filled != box.numel()) throw InputError("the shards in ", folder_.string(), " do not cover ", name);
}

void CheckpointReader::load(const State& state, const std::string& prefix, std::string_view advice) {
  for (const auto& [name, entry] : manifest_.tensors) {
    if (name.starts_with(prefix) && !state.contains(name))
      throw CheckpointMisfit(folder_.string(), " holds ", name, ", which this run lacks. ", advice);
  }
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(prefix)) load_one(name, tensor, advice);
  }
}

void CheckpointReader::load_one(const std::string& name, const ShardedTensor& tensor, std::string_view advice) {
  if (!manifest_.tensors.contains(name)) throw CheckpointMisfit(folder_.string(), " lacks ", name, ". ", advice);
  if (const Shape& shape = manifest_.tensors.at(name).type.shape; shape != tensor.global_shape()) {
    throw CheckpointMisfit(folder_.string(), " holds ", name, " with the shape ", at::IntArrayRef(shape),
                           ", where this run has ", at::IntArrayRef(tensor.global_shape()), ". ", advice);
  }
  tensor.fill([&](const Tensor& part) { read(name, tensor.layout().box(), part); });
}

void CheckpointReader::load_model(const Module& model) {
  State state = state_of(model, /*adapters=*/manifest_.base.has_value());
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
    load_one(name, parameter->master, "");
    parameter->refresh();
  }
}

CheckpointReader open_despite_pruning(const std::function<fs::path()>& find) {
  for (fs::path path = find();;) {
    try {
      return CheckpointReader(path);
    } catch (const InputError&) {
      if (fs::exists(path) || std::exchange(path, find()) == path) throw;
    }
  }
}

CheckpointReader open_checkpoint_at(const fs::path& path, std::string_view key, const std::string& subfolder) {
  return open_despite_pruning([&] {
    if (fs::exists(path / Manifest::kFileName)) return path;
    for (const CheckpointFolder& folder : {CheckpointFolder(path), CheckpointFolder(path / subfolder)}) {
      if (const Shape steps = folder.steps(); !steps.empty()) return folder.of_step(steps.back());
    }
    const std::string_view advice = key.starts_with("checkpoint.")
                                        ? ". For a Hugging Face folder, set checkpoint.initial_load_in_hf."
                                        : ". It is a Hugging Face folder.";
    throw InputError(key, " ", quote(path.string()), " holds no rhea checkpoint",
                     fs::exists(path / "config.json") ? advice : "");
  });
}

}  // namespace rhea
