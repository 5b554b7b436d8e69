// The frozen model under a LoRA run. A checkpoint holds only the adapters, and says where the rest came from: a Hugging
// Face folder, another checkpoint, or the seed. Whoever opens it reads the base from there, and checks its fingerprint.
#pragma once

#include "rhea/framework/checkpoint/fingerprint.h"
#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/hugging_face/import.h"
#include "rhea/framework/nn/model.h"

namespace rhea {

/// Sets what a model needs of its context in order to take a checkpoint's weights for evaluation.
void prepare_for_inference(Context& context, const CheckpointReader& checkpoint);

/// For a checkpoint of adapters: loads its base, and returns the record of that. `moved_to` is lora.base_path. A base
/// that was drawn must be in the model already. All failures are CheckpointMisfits.
Manifest::Base load_base(const CheckpointReader& checkpoint, const std::string& moved_to, const Module& model);

/// Takes the fingerprint of the model's base. It is recorded if `base` has none yet, and must otherwise be the same.
/// Every rank must call it.
void confirm_base(Manifest::Base& base, const Module& model);

/// The model of a checkpoint of adapters, for an export. It has no values: read() gives them for one tensor at a time.
class BaseReader {
 public:
  /// `may_run_code` is for a model that runs code from its own folder.
  BaseReader(const CheckpointReader& checkpoint, const std::string& moved_to, bool may_run_code);

  const Model& model() const { return *model_; }
  const Manifest::Base& record() const { return record_; }

  /// Whole, in fp32. Each parameter can be read once, or several times in a row.
  const Tensor& read(const Parameter& parameter);

  /// After all have been read. Throws if they are not the checkpoint's base.
  void confirm();

 private:
  Manifest::Base record_;
  std::string model_name_;
  Context context_;
  std::unique_ptr<Model> model_;
  std::optional<CheckpointReader> saved_;
  std::optional<HfImport> imported_;
  Fingerprint fingerprint_{at::kCPU};
  const Parameter* last_ = nullptr;
  Tensor values_;
};

}  // namespace rhea
