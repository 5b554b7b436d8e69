#pragma once

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/train/options.h"

namespace rhea {

/// The checkpoint that training with these options would start from. Nothing if that is a Hugging Face folder.
/// Throws InputError if there is neither.
std::optional<CheckpointReader> find_checkpoint(const Options& options);

struct SamplingOptions {
  int64_t max_new_tokens = 200;
  double temperature = 0.8;
  int64_t top_k = 50;

  void describe(Schema& s);
};

/// A saved model on one device. The model's options are the checkpoint's.
class TrainedModel {
 public:
  explicit TrainedModel(const Options& options);

  int64_t vocab_size() const;

  /// fp32 [ids, vocabulary], on the host. Throws InputError for an unknown id, or more ids than training.seq_len.
  Tensor logits(std::span<const int64_t> ids) const;

  /// Hands each new id to `emit`. Only ids below `limit` are drawn. The model sees the last training.seq_len ids.
  void generate(Shape ids, const SamplingOptions& sampling, int64_t limit,
                const std::function<void(int64_t)>& emit) const;

 private:
  struct Loaded;

  std::shared_ptr<const Loaded> loaded_;
};

}  // namespace rhea
