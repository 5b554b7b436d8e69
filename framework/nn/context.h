#pragma once

#include <map>

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/distributed/sharded_tensor.h"
#include "rhea/framework/nn/batch.h"
#include "rhea/framework/nn/pass_state.h"

namespace rhea {

class Recipe;

/// Matmuls in the compute dtype.
std::shared_ptr<Recipe> plain_recipe();

/// What the config says about how layers work.
struct LayerOptions {
  double z_loss = 0;                 ///< training.z_loss.
  int64_t loss_chunk_tokens = 0;     ///< training.loss_chunk_tokens.
  bool logs_activation_rms = false;  ///< metrics.activation_rms.

  int64_t pass_tokens = 0;  ///< That a data-parallel rank has in one pass of training, before TP shares them.
  int tensor_chunks = 0;    ///< parallelism.tensor_parallel_chunks.
  ExpertDispatchOptions expert_dispatch;
  std::optional<double> expert_kept_load;  ///< parallelism.expert_kept_load.

  at::ScalarType matrix_gradient_dtype = at::kFloat;  ///< For the roles matrix and expert. Other gradients are fp32.
  at::ScalarType reduce_dtype = at::kFloat;           ///< In which gradients travel between the data-parallel ranks.
};

/// What all layers of a model share. It outlives the model, and never changes: what does is in a PassState.
struct Context {
  ParallelDims dims;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  ///< Of activations and of the weights' compute copies.
  uint64_t seed = 0;
  int64_t max_length = 0;                  ///< Of a sequence.
  std::optional<int64_t> training_length;  ///< training.seq_len, where validation may have made max_length longer.
  bool draws_weights = true;               ///< False if they will be loaded. Random ones then stay zero until that.
  bool watches_scores = false;             ///< Set for optimizer.qk_clip. Each attention layer then adds a ScoreWatch.
  LayerOptions layers;
  std::shared_ptr<Recipe> recipe = plain_recipe();  ///< Makes the layers' matmuls.

  /// In a pipeline: the ranks that hold each parameter and buffer, by its name.
  std::shared_ptr<const std::map<std::string, Placement>> placements;

  /// Reads as a bool, which is false in validation and sampling. It looks at the pass that is running.
  struct IsTraining {
    operator bool() const { return PassState::current().is_training; }
  };
  static constexpr IsTraining is_training{};  // NOLINT(readability-identifier-naming)

  Placement placement_of(const std::string& name) const { return placements ? placements->at(name) : Placement(); }
  at::TensorOptions options() const { return at::TensorOptions(device).dtype(dtype); }
};

/// A module's place in its model: the first argument of every module's constructor.
struct Scope {
  const Context* context;
  std::string path;  ///< Such as "layers.0.attention"; empty for the model.

  std::string path_of(std::string_view name) const { return str(path, path.empty() ? "" : ".", name); }
  Scope child(std::string_view name) const { return {context, path_of(name)}; }
};

}  // namespace rhea
