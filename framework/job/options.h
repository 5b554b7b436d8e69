#pragma once

#include "rhea/framework/amp/grad_scaler.h"
#include "rhea/framework/amp/spike_guard.h"
#include "rhea/framework/checkpoint/options.h"
#include "rhea/framework/compile/compile.h"
#include "rhea/framework/config/config.h"
#include "rhea/framework/data/documents.h"
#include "rhea/framework/data/loader.h"
#include "rhea/framework/distributed/world.h"
#include "rhea/framework/job/callback.h"
#include "rhea/framework/job/monitoring.h"
#include "rhea/framework/nn/model.h"
#include "rhea/framework/optim/options.h"
#include "rhea/framework/optim/schedule.h"
#include "rhea/framework/optim/transfer.h"
#include "rhea/framework/parallel/options.h"
#include "rhea/framework/runtime/device.h"

namespace rhea {

struct JobOptions {
  std::string dump_folder = "outputs", description;
  Strings plugins;
  bool print_config = false;
  DeviceChoice device = DeviceChoice::kAuto;
  std::optional<double> time_limit_minutes;

  void describe(Schema& s);
};

struct TrainingOptions {
  DataOptions data;
  DocumentOptions documents;
  int64_t local_batch_size = 8, global_batch_size = -1, seq_len = 2048, steps = 10'000;
  double max_norm = 1;
  std::optional<at::ScalarType> precision;
  bool float8 = false, enable_cpu_offload = false;
  std::optional<at::ScalarType> gradient_dtype;
  int64_t loss_chunk_tokens = 0;
  double z_loss = 0;
  at::ScalarType reduce_dtype = at::kFloat;
  std::optional<double> memory_limit_gib;
  std::optional<int64_t> data_seed;
  Ramp batch_size_ramp;  ///< Up to each point's step, a step has its number of sequences.
  SpikeOptions spikes;

  /// When the run reaches step `first`, it passes over the samples of that step and of those up to `last`.
  struct DataSkip {
    int64_t first = 0, last = 0;
    bool operator==(const DataSkip&) const = default;
  };
  std::vector<DataSkip> data_skips;
  bool float8_head = false;
  Strings freeze;

  void describe(Schema& s);

  at::ScalarType compute_dtype(bool on_gpu) const { return precision.value_or(on_gpu ? at::kBFloat16 : at::kFloat); }

  /// The bytes that a rank's tensors may take on a device with this many, of which NCCL takes some.
  double memory_limit(double device_bytes, double nccl_bytes) const;

  /// Throws InputError if the batch does not fit the mesh.
  BatchPlan batch_plan(const ParallelDims& dims) const;
};

struct MetricsOptions {
  int64_t log_freq = 1;
  bool enable_tensorboard = false;
  std::string save_tb_folder = "tb";
  NormOptions norms;
  bool activation_rms = false;
  bool enable_wandb = false;

  void describe(Schema& s);
};

struct DebugOptions {
  int64_t seed = 0;
  bool deterministic = false;
  double collective_delay_ms = 0;

  void describe(Schema& s);
};

/// A whole config, typed and checked.
struct Options {
  /// Throws InputError, naming each wrong key and where it was set.
  explicit Options(const Config& config);

  fs::path checkpoint_folder() const { return fs::path(job.dump_folder) / checkpoint.folder; }

  /// That of the run which wrote the dump folder's config.yaml. Without one, the same.
  fs::path last_checkpoint_folder() const;

  /// Training's batch plan. A pipeline cuts each pass into micro-batches, and takes those of all passes through one
  /// schedule. Throws InputError if they do not fit the mesh.
  BatchPlan batch_plan(const ParallelDims& dims) const;

  /// The same for one step, which has fewer micro-batches while training.batch_size_ramp lasts.
  BatchPlan batch_plan_at(int64_t step, const ParallelDims& dims) const;

  /// How many samples a step takes on all ranks, and how many training.skip_data passes over just before it.
  int64_t samples_at(int64_t step, const ParallelDims& dims) const;
  int64_t samples_skipped_at(int64_t step, const ParallelDims& dims) const;

  /// Whether the model may run code from its own folder.
  bool trusts_remote_code() const;

  uint64_t data_seed() const { return training.data_seed.value_or(debug.seed); }

  /// What the model's layers get in training.
  Context training_context(const ParallelDims& dims, at::Device device, at::ScalarType dtype) const;

  /// A new recipe for training's matmuls. Throws InputError if it cannot take a pass's tokens.
  std::shared_ptr<Recipe> recipe(const ParallelDims& dims) const;
  StageOptions stage_options() const;

  /// One pass of validation. Throws InputError if it does not fit the mesh.
  BatchPlan validation_pass(const ParallelDims& dims) const;

  JobOptions job;
  ModelOptions model;
  TrainingOptions training;
  LoraOptions lora;
  OptimizerOptions optimizer;
  LrSchedule lr_scheduler;
  GradScalerOptions grad_scaler;
  ParallelismOptions parallelism;
  RecomputeOptions activation_checkpoint;
  CompileOptions compile;
  CheckpointOptions checkpoint;
  ValidationOptions validation;
  MetricsOptions metrics;
  ProfilingOptions profiling;
  CommOptions comm;
  DebugOptions debug;
  TransferOptions mup;
  PluginCallbacks callbacks;

  std::string resolved;  ///< YAML with every option's value, which reproduces the run.
  std::vector<OptionDoc> docs;

  Strings notes;  ///< What of torchtitan's keys has no effect, or means something else.
  Strings needs;  ///< What the user must still do before this can train.

  /// Throws InputError with `needs`, if there are any.
  void require_ready() const;

 private:
  Options() = default;
  void read(Value root, const fs::path& folder);
};

}  // namespace rhea
