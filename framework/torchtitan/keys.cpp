#include "rhea/framework/torchtitan/keys.h"

namespace rhea::torchtitan {
namespace {

InertKeys inert(std::string_view section, std::string_view names, std::string reason) {
  InertKeys entry{.reason = std::move(reason)};
  for (const std::string& name : split(names, ' ')) entry.keys.push_back(str(section, ".", name));
  return entry;
}

}  // namespace

const std::vector<InertKeys>& inert_keys() {
  static const std::vector<InertKeys> all{
      inert("job", "config_file", "only the command line names a config file"),
      inert("job", "save_config_file", "every run writes config.yaml to its dump folder"),
      inert("profiling", "save_traces_folder profiler_active profiler_warmup",
            "a trace is of one step, and goes to profile/"),
      inert("profiling", "enable_memory_snapshot save_memory_snapshot_folder", "`rhea plan` shows the memory"),
      inert("memory_estimation", "enable disable_fake_mode", "`rhea plan` shows the memory"),
      inert("metrics", "disable_color_printing save_for_all_ranks", "rank 0 writes the metrics of all, without colors"),
      inert("model", "print_after_conversion", "the log names each group of parameters"),
      inert("optimizer", "implementation", "every rule is fused"),
      inert("training", "gc_freq gc_debug", "there is no garbage collector"),
      inert("training", "enable_cpu_offload", "all state stays on the GPU, so check the memory with `rhea plan`"),
      inert("training.dataloader", "num_workers persistent_workers pin_memory prefetch_factor",
            "one thread reads the next batch ahead"),
      inert("validation.dataloader", "num_workers persistent_workers pin_memory prefetch_factor",
            "one thread reads the next batch ahead"),
      inert("parallelism", "disable_loss_parallel enable_async_tensor_parallel",
            "TP always shares the loss, and hides its traffic"),
      inert("parallelism",
            "module_fqns_per_model_part pipeline_parallel_schedule_csv pipeline_parallel_expert_parallel_overlap",
            "the other pipeline_parallel keys decide the stages and their order, and the result is the same"),
      inert("parallelism", "context_parallel_load_balancer context_parallel_rotate_method",
            "each rank takes an early and a late chunk, and gathers the keys"),
      inert("parallelism", "expert_tensor_parallel_degree expert_parallel_comm_backend",
            "an expert is never cut, and its tokens travel over NCCL"),
      inert("checkpoint", "enable_ft_dataloader_checkpoints", "every checkpoint has the data's position"),
      inert("checkpoint", "initial_load_in_hf_quantized", "the folder's config.json says whether it is quantized"),
      inert("checkpoint", "enable_first_step_checkpoint", "the folder is locked, and so tried, at the start"),
      inert("activation_checkpoint",
            "per_op_sac_force_recompute_mm_shapes_by_fqns early_stop memory_budget visualize_memory_budget_pareto "
            "preserve_rng_state determinism_check debug",
            "recomputation changes no bit, and the mode `auto` fits it to training.memory_limit_gib"),
      inert("compile", "enable components", "the layers are fused already, and the step is a CUDA graph"),
      inert("quantize.linear.float8", "enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp emulate",
            "FP8 is gathered as FP8, its scales come from the step before, and the CPU imitates it"),
      {{"quantize.linear.float8.filter_fqns", "quantize.linear.float8.recipe_name", "quantize.linear.mx",
        "quantize.grouped_mm"},
       "model.converters does not name their converter"},
      inert("comm", "trace_buf_size save_traces_folder save_traces_file_prefix",
            "a stall ends the job, and names its step"),
      inert("fault_tolerance",
            "process_group process_group_timeout_ms replica_id group_size min_replica_size semi_sync_method",
            "fault_tolerance.enable is false"),
      inert("debug", "deterministic_warn_only", "every op that rhea uses has a deterministic form")};
  return all;
}

const std::vector<MissingFeature>& missing_features() {
  static const std::vector<MissingFeature> all{
      {"job.custom_config_module", "A plugin declares its own options."},
      {"experimental.custom_args_module", "A plugin declares its own options."},
      {"experimental.custom_import", "Models and optimizers come from job.plugins."},
      {"optimizer.early_step_in_backward", "It would also turn clipping off, which training.max_norm=0 does."},
      {"checkpoint.create_seed_checkpoint", "None is needed, since a seed gives the same weights on any mesh."},
      {"checkpoint.load_only", "Use checkpoint.initial_load_path, with checkpoint.enable false."},
      {"comm.mode", "`rhea plan` and `rhea rehearse` run one rank of a job alone."},
      {"fault_tolerance.enable", "A job that is started again goes on from its newest checkpoint."},
      {"debug.moe_force_load_balance", "Routers always choose."}};
  return all;
}

}  // namespace rhea::torchtitan
