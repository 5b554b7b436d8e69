#pragma once

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/inference/sampling.h"
#include "rhea/framework/job/options.h"

namespace rhea {

/// The checkpoint that training with these options would start from. Nothing if that is a Hugging Face folder.
/// Throws InputError if there is neither.
std::optional<CheckpointReader> find_checkpoint(const Options& options);

/// The same weights, with the options that they were trained under.
struct SavedWeights {
  explicit SavedWeights(const Options& options);

  /// Before the model is built, which then has neither masters nor gradients.
  void prepare(Context& context) const;

  /// Takes those that validation sees, where they are not training's.
  void load_into(Model& target);

  /// After that, on all ranks together: checks that LoRA's adapters lie on their own base.
  void confirm(const Model& target);

  /// The folder with the model's tokenizer.json, or else with the copy that its prepared data has. It may be empty.
  fs::path tokenizer_folder() const;

  std::optional<CheckpointReader> checkpoint;
  fs::path path;
  ModelOptions model;
  TrainingOptions training;
  DataTokenizer data;

 private:
  LoraOptions lora_;  // Of the command, and not of the checkpoint.
  std::optional<Manifest::Base> base_;
};

/// A saved model on one device. The model's options are the checkpoint's.
class TrainedModel {
 public:
  explicit TrainedModel(const Options& options);

  int64_t vocab_size() const;

  /// The end tokens of its tokenizer and of its training data, as far as they are known.
  Shape end_ids() const;

  /// Why generate() must run the whole sequence for each token. It is empty if the model works with a key/value cache.
  const std::string& cache_obstacle() const;

  /// How much a document's hidden states change, at most and relative to their size, when another precedes it in a row.
  double leak_between_documents() const;

  /// fp32 [ids, vocabulary], on the host. Throws InputError for an unknown id, or more ids than training.seq_len.
  Tensor logits(std::span<const int64_t> ids) const;

  /// Hands each new id to `emit`. Only ids below `limit` are drawn. The model sees the last training.seq_len ids.
  void generate(Shape ids, const SamplingOptions& sampling, int64_t limit,
                const std::function<void(int64_t)>& emit) const;

  /// The same for several prompts at once, which may differ in length. Prompt i draws from the seed debug.seed + i.
  void generate(const std::vector<Shape>& prompts, const SamplingOptions& sampling, int64_t limit,
                const EmitId& emit) const;

 private:
  struct Loaded;

  std::shared_ptr<const Loaded> loaded_;
};

}  // namespace rhea
