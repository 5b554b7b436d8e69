#pragma once

#include <map>

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/distributed/sharded_tensor.h"

namespace rhea {

class BlockRunner;
class DeferredGradients;
class Float8Scales;
class KeyValueCache;
class LastLayer;
class Recomputer;

/// What all layers of a model share. It outlives the model.
struct Context {
  ParallelDims dims;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  ///< Of activations and of the weights' compute copies.
  uint64_t seed = 0;
  bool draws_weights = true;  ///< False if they will be loaded. Random ones then stay zero until that.
  int64_t max_length = 0;     ///< Of a sequence.
  ExpertDispatchOptions expert_dispatch;
  at::ScalarType matrix_gradient_dtype = at::kFloat;  ///< For the roles matrix and expert; other gradients are fp32.
  Float8Scales* float8 = nullptr;                     ///< Set while Linears multiply in FP8.

  bool is_training = true;  ///< False in validation and sampling.

  // How layers reach the pass that is running them. Each is null outside it.
  BlockRunner* block_runner = nullptr;    ///< Attaches sharding and recomputation at block boundaries.
  Recomputer* recomputer = nullptr;       ///< Set while a block runs whose cheap activations are to be dropped.
  DeferredGradients* deferred = nullptr;  ///< Set in a backward pass that leaves the weights' gradients for later.

  /// In a pipeline: the ranks that hold each parameter and buffer, by its name.
  std::shared_ptr<const std::map<std::string, Placement>> placements;

  /// These three are the config's training.z_loss, training.loss_chunk_tokens and metrics.activation_rms.
  double z_loss = 0;
  int64_t loss_chunk_tokens = 0;
  bool logs_activation_rms = false;

  /// training.seq_len, where validation may have made max_length longer.
  std::optional<int64_t> training_length;

  Tensor token_weight;  ///< In a step: 1 / the number of its tokens that have a label, on all ranks.

  /// A block that is recomputed runs twice.
  enum class BlockRun : uint8_t { kOnly, kFirstOfTwo, kRecomputation };
  BlockRun block_run = BlockRun::kOnly;

  /// Where the backward pass is to start besides the main loss, until carry_losses() takes them into the graph.
  struct PendingLoss {
    Tensor value, grad;
  };
  std::vector<PendingLoss> pending_losses;

  LastLayer* last_layer = nullptr;  ///< Set while a block runs that is recomputed.

  int64_t pass_tokens = 0;  ///< That a data-parallel rank has in one pass of training, before TP shares them.
  int tensor_chunks = 0;    ///< parallelism.tensor_parallel_chunks.
  at::ScalarType reduce_dtype = at::kFloat;  ///< In which gradients travel between the data-parallel ranks.
  bool keeps_gradients = false;              ///< Whole gradients are summed over the passes before they travel.

  bool watches_scores = false;  ///< Set for optimizer.qk_clip. Each attention layer then adds a ScoreWatch.

  KeyValueCache* cache = nullptr;  ///< Set in sampling, as is Batch::cache.

  std::optional<double> expert_kept_load;  ///< parallelism.expert_kept_load.
  bool float8_head = false;                ///< training.float8_head.

  Placement placement_of(const std::string& name) const { return placements ? placements->at(name) : Placement(); }

  /// The same for validation, which never uses FP8 and drops no token for lack of an expert's capacity.
  Context for_evaluation() const {
    Context context = *this;
    context.is_training = false;
    context.float8 = nullptr;
    context.expert_dispatch.capacity_factor.reset();
    return context;
  }

  at::TensorOptions options() const { return at::TensorOptions(device).dtype(dtype); }
};

/// A module's place in its model: the first argument of every module's constructor.
struct Scope {
  Context* context;
  std::string path;  ///< Such as "layers.0.attention"; empty for the model.

  std::string path_of(std::string_view name) const { return str(path, path.empty() ? "" : ".", name); }
  Scope child(std::string_view name) const { return {context, path_of(name)}; }
};

/// Sequences of one length. Activations have one row for each token: [size() * local_length(), dim], or this rank's
/// share of those rows under tensor parallelism.
struct Batch {
  Tensor tokens;      ///< int64 [batch, length]: whole sequences, under context parallelism too.
  Tensor grad_scale;  ///< In training: the gradient of each token's loss, for layers that add a loss of their own.

  /// If attention stops at documents' ends: what it adds to the scores, [batch, 1, length, length]. It takes memory
  /// only once it is read, which AttentionSpec::of() does not do.
  OptionalTensor attention_mask;
  Mesh cp;  ///< The ranks that share these sequences. See own_tokens().

  Tensor labels;  ///< What each token should predict, shaped like them; negative if nothing. Undefined in sampling.

  /// If whole conversations are packed: true for the tokens that only fill up a sequence. Shaped like the tokens.
  OptionalTensor padding;

  /// In an evaluation that wants them, the head writes two numbers for each label that this rank works on: the
  /// log-probability, and 1 if another id is likelier. fp32 [batch, length, 2].
  OptionalTensor token_scores;

  /// In sampling: what attention has kept of the sequences' first tokens. The layers then work only on the others.
  KeyValueCache* cache = nullptr;

  int64_t size() const { return tokens.size(0); }

  /// For layers that work on whole sequences. Under context parallelism or with a cache they cannot, and it throws
  /// InputError.
  int64_t length() const;

  /// How many tokens of each sequence this rank works on.
  int64_t local_length() const;

  /// int32 [batch, local_length()]: each token's position, counted from the start of its document.
  Tensor positions() const;

  /// For [batch, length], such as the tokens or the labels: at each place the element `offset` places later, or `fill`
  /// if that lies outside the sequence or the document. An Embedding gives zeros for the id -1.
  Tensor shifted(const Tensor& sequences, int64_t offset, int64_t fill = -1) const;
};

/// From [batch, length, ...] to the part that this rank works on under context parallelism. A sequence is cut into
/// 2 * cp chunks. Rank r takes the r-th from the start and the r-th from the end, which evens out the causal work.
Tensor own_tokens(const Tensor& sequences, const Mesh& cp);

}  // namespace rhea
