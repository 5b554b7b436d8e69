// What a layer is given: the Batch, the PassState of the pass that is running, and the Context, which never changes.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "rhea/framework/distributed/parallel_dims.h"
#include "rhea/framework/distributed/sharded_tensor.h"
#include "rhea/framework/nn/tuning.h"
#include "rhea/kernels/attention/documents.h"

namespace rhea {

class SamplingCache;

/// Sequences of one length. Activations have one row for each token: [size() * local_length(), dim], or this rank's
/// share of those rows under tensor parallelism. The fields here always cover whole sequences.
struct Batch {
  Tensor tokens;  ///< int64 [batch, length].
  Tensor labels;  ///< What each token should predict, shaped like them; negative if nothing. Undefined in sampling.

  /// Set if attention stops at the ends of documents. document_mask() makes a dense mask from them.
  std::optional<DocumentBounds> documents;

  /// If whole conversations are packed: true for the tokens that only fill up a sequence. Shaped like the tokens.
  OptionalTensor padding;

  /// In training, int64 [batch]: each sequence's number in the run, which is the same on any mesh.
  OptionalTensor samples;

  Mesh cp;  ///< The ranks that share these sequences. See own_tokens().

  /// In sampling: what the layers have kept of the sequences' first tokens. They then work only on the others.
  SamplingCache* cache = nullptr;

  Tensor grad_scale;  ///< In training: the gradient of each token's loss, for layers that add a loss of their own.

  /// In an evaluation that wants them, the head writes two numbers for each label that this rank works on: the
  /// log-probability, and 1 if another id is likelier. fp32 [batch, length, 2].
  OptionalTensor token_scores;

  int64_t size() const { return tokens.size(0); }

  /// For layers that work on whole sequences. Under context parallelism or with a cache they cannot, and it throws
  /// InputError.
  int64_t length() const;

  /// How many tokens of each sequence this rank works on, and those tokens' part of any [batch, length, ...].
  int64_t local_length() const;
  Tensor local_part(const Tensor& sequences) const;

  /// int32 [batch, local_length()]: each token's position, counted from the start of its document.
  Tensor positions() const;

  /// For [batch, length], such as the tokens or the labels: at each place the element `offset` places later, or `fill`
  /// if that lies outside the sequence or the document. An Embedding gives zeros for the id -1.
  Tensor shifted(const Tensor& sequences, int64_t offset, int64_t fill = -1) const;
};

/// From [batch, length, ...] to the part that this rank works on under context parallelism. A sequence is cut into
/// 2 * cp chunks. Rank r takes the r-th from the start and the r-th from the end, which evens out the causal work.
Tensor own_tokens(const Tensor& sequences, const Mesh& cp);

class BlockRunner;
class Linear;

/// A queue of weight gradients that are computed later.
///
/// A layer's backward pass has two halves. The gradient of its input is urgent, since all earlier layers wait for it.
/// The gradient of its weight is needed only by the optimizer, so it can fill idle time, or hide a collective.
class DeferredGradients {
 public:
  using Work = std::function<void(const Tensors& operands)>;

  /// `operands` are the tensors that `work` reads. `name` is for errors.
  void add(std::string name, Tensors operands, Work work);

  /// Runs the work in the order in which it was added, and lets go of each one's operands before the next.
  void run();

 private:
  struct Entry {
    std::string name;
    Tensors operands;
    Shape versions;
    Work work;
  };
  std::vector<Entry> entries_;
};

/// Selective recomputation (`selective_ac_option: op`). It drops a block's activations that one memory-bound kernel can
/// restore, and keeps those of matmuls and attention. Whole blocks are recomputed by parallel/recompute_block.h.
class Recomputer {
 public:
  void add(const Tensor& activation, std::function<Tensor()> restore);

  /// Frees them, apart from any that the block hands on, or has changed in place: restoring would undo the change.
  void drop(const Tensors& outputs);
  void restore();

 private:
  struct Entry {
    Tensor activation;
    int64_t version;
    std::function<Tensor()> restore;
  };
  std::vector<Entry> entries_;
};

/// All that changes while one micro-batch goes forward and backward through a model. Each Pass has one, and makes it
/// the thread's current one while it runs. So layers reach it even in a model that calls its own blocks with a Batch of
/// its own, and in the backward pass, which gets no Batch.
struct PassState {
  /// Outside any pass it is an idle state, in which layers train and nothing is sharded or recomputed.
  static PassState& current();

  class Scope {
   public:
    explicit Scope(PassState& state);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    PassState* outer_;
  };

  bool is_training = true;  ///< False in validation and sampling.
  Tensor token_weight;      ///< In a step: 1 / the number of its tokens that have a label, on all ranks.

  BlockRunner* block_runner = nullptr;    ///< Attaches sharding and recomputation at block boundaries.
  SamplingCache* cache = nullptr;         ///< Set in sampling, as is Batch::cache.
  DeferredGradients* deferred = nullptr;  ///< Set while the backward pass leaves the weights' gradients for later.
  Recomputer* recomputer = nullptr;       ///< Set while a block runs whose cheap activations are to be dropped.

  /// A block that is recomputed runs twice. The second time, nobody reads the layer that it names in ends_with().
  enum class BlockRun : uint8_t { kOnly, kFirstOfTwo, kRecomputation };
  BlockRun block_run = BlockRun::kOnly;
  const Linear* last_layer = nullptr;
  bool skips_last_layer = false;
  Tensors last_results;  ///< That layer leaves its results here, for a check of the declaration.

  /// Where the backward pass is to start besides the main loss, until carry_losses() takes them into the graph.
  struct PendingLoss {
    Tensor value, grad;
  };
  std::vector<PendingLoss> pending_losses;

  /// A layer sets this when it looks at the tokens of the other context-parallel ranks. A model in which none does
  /// would train on pieces of its sequences, and is refused.
  bool has_crossed_ranks = false;

  /// Until it is set, nothing that the pass has computed has a use for a gradient, and the pass drops its graph.
  bool has_met_trained_weight = true;
};

/// Returns `carriers` unchanged. When the backward pass reaches them, it also starts from the losses that have been
/// added since the last call. A pass calls this at the end of each block, so that a block's losses need its weights
/// only while they are gathered, and are recomputed with it.
Tensors carry_losses(const Tensors& carriers);

/// A layer's word that `restore` returns a new tensor equal to `activation`. `restore` must hold no autograd history.
inline void offer_to_recompute(const Tensor& activation, std::function<Tensor()> restore) {
  if (Recomputer* recomputer = PassState::current().recomputer) recomputer->add(activation, std::move(restore));
}

class Recipe;

/// Matmuls in the compute dtype.
std::shared_ptr<Recipe> plain_recipe();

/// What the config says about how layers work.
struct LayerOptions {
  double z_loss = 0;                 ///< training.z_loss.
  int64_t loss_chunk_tokens = 0;     ///< training.loss_chunk_tokens.
  bool logs_activation_rms = false;  ///< metrics.activation_rms.
  bool compiles_blocks = false;      ///< compile.blocks.

  int64_t pass_tokens = 0;  ///< That a data-parallel rank has in one pass of training, before TP shares them.
  int tensor_chunks = 0;    ///< parallelism.tensor_parallel_chunks.
  ExpertDispatchOptions expert_dispatch;
  std::optional<double> expert_kept_load;  ///< parallelism.expert_kept_load.

  int master_bits = 32;   ///< optimizer.master_bits.
  bool offloads = false;  ///< training.enable_cpu_offload.

  at::ScalarType matrix_gradient_dtype = at::kFloat;  ///< For the roles matrix and expert. Other gradients are fp32.
  bool sums_in_bf16 = false;                          ///< Such a gradient stays in bf16 when more is added to it.
  at::ScalarType reduce_dtype = at::kFloat;           ///< In which gradients travel between the data-parallel ranks.
};

enum class FirstWeights : uint8_t {
  kDrawn,
  kLoaded,  ///< Random ones stay zero until then.
  kAny,     ///< In a rehearsal, where only their scale matters.
};

/// What all layers of a model share. It outlives the model, and never changes: what does is in a PassState.
struct Context {
  ParallelDims dims;
  at::Device device = at::kCPU;
  at::ScalarType dtype = at::kFloat;  ///< Of activations and of the weights' compute copies.
  uint64_t seed = 0;
  int64_t max_length = 0;                  ///< Of a sequence.
  std::optional<int64_t> training_length;  ///< training.seq_len, where validation may have made max_length longer.
  FirstWeights first_weights = FirstWeights::kDrawn;
  bool watches_scores = false;  ///< Set for optimizer.qk_clip. Each attention layer then adds a ScoreWatch.
  LayerOptions layers;
  Tuning tuning;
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
