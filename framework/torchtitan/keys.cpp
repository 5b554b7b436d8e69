#include "rhea/framework/torchtitan/keys.h"

#include <algorithm>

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

namespace {

struct Row {
  std::string model;
  Strings names;  // Those after the first are the same, with attention that stays within documents.
  std::string keys;
  bool attends_within_documents = false;
};

std::vector<Row> all_flavors(int64_t seq_len) {
  const std::string qwen_debug = "dim: 256, n_layers: 8, n_heads: 16, n_kv_heads: 8, head_dim: 128, vocab_size: 2048";
  const std::string by_bias = "balance_loss_coeff: 0, load_balance_coeff: 1e-3";
  const std::string qwen_moe = "name: moe, flavor: 30b-a3b, " + by_bias;
  const std::string deepseek =
      str("norm_eps: 1e-5, n_mtp_layers: 0, ", by_bias, seq_len > 4096 ? "" : ", rope_scaling: {factor: 1}");
  const std::string deepseek_2 = deepseek + ", flavor: 16b, score_func: softmax, route_norm: false";
  return {
      {"llama3",
       {"debugmodel", "debugmodel_flex_attn", "debugmodel_varlen_attn"},
       "flavor: debugmodel, rope_scaling: {factor: 8}"},
      {"llama3", {"8b", "8b_flex", "8b_varlen"}, "flavor: 8b"},
      {"llama3", {"70b"}, "flavor: 70b"},
      {"llama3", {"405b"}, "flavor: 70b, dim: 16384, n_layers: 126, n_heads: 128, ffn_dim_multiplier: 1.2"},
      {"qwen3", {"debugmodel"}, "flavor: 0.6b, " + qwen_debug},
      {"qwen3", {"debugmodel_moe"}, str(qwen_moe, ", ", qwen_debug, ", ffn_dim: 3072, num_experts: 64")},
      {"qwen3", {"30b-a3b"}, qwen_moe},
      {"qwen3",
       {"235b-a22b"},
       qwen_moe + ", dim: 4096, n_layers: 94, n_heads: 64, ffn_dim: 12288, moe_inter_dim: 1536, rope_theta: 5e6"},
      {"deepseek_v3",
       {"debugmodel", "debugmodel_flex_attn"},
       deepseek_2 + ", route_scale: 1, mscale_all_dim: 0.7, dim: 256, n_layers: 6, vocab_size: 2048, ffn_dim: 1024, "
                    "moe_inter_dim: 256, num_experts: 8, top_k: 3"},
      {"deepseek_v3", {"16b"}, deepseek_2 + ", route_scale: 1, mscale_all_dim: 0.7", true},
      {"deepseek_v3",
       {"236b"},
       deepseek_2 + ", route_scale: 16, dim: 5120, n_layers: 60, n_heads: 128, ffn_dim: 12288, moe_inter_dim: 1536, "
                    "num_experts: 160, num_expert_groups: 8, num_limited_groups: 3, q_lora_rank: 1536",
       true},
      {"deepseek_v3", {"671b"}, deepseek + ", flavor: 671b", true},
      {"gpt_oss", {"debugmodel"}, by_bias + ", flavor: 20b, dim: 256, n_layers: 4, num_experts: 8"},
      {"gpt_oss", {"20b"}, by_bias + ", flavor: 20b"},
      {"gpt_oss", {"120b"}, by_bias + ", flavor: 120b"}};
}

}  // namespace

std::optional<Flavor> find_flavor(const std::string& model, const std::string& flavor, int64_t seq_len) {
  const std::string name = lowercase(flavor);
  for (const Row& row : all_flavors(seq_len)) {
    if (row.model != lowercase(model) || std::ranges::count(row.names, name) == 0) continue;
    const Value keys = parse_yaml("{" + row.keys + "}", "torchtitan's flavor " + flavor);
    const bool is_rheas = name == "debugmodel" || (keys.find("name") == nullptr && keys.at("flavor").text == name);
    return Flavor{keys, row.attends_within_documents || name != row.names[0], is_rheas};
  }
  return std::nullopt;
}

}  // namespace rhea::torchtitan
