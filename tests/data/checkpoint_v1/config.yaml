job:
  dump_folder: "outputs/checkpoint_v1"
  description: ""
  print_config: false
  device: cpu
model:
  name: moe
  flavor: debugmodel
  dim: 8
  n_layers: 2
  n_heads: 2
  n_kv_heads: 1
  head_dim: ~
  vocab_size: 11
  ffn_dim: 6
  ffn_dim_multiplier: 1
  multiple_of: 256
  norm_eps: 1e-05
  rope_theta: 5e+05
  rope_scaling:
    factor: 1
    low_freq_factor: 1
    high_freq_factor: 4
    original_max_position_embeddings: 8192
  tie_embeddings: true
  qkv_bias: false
  qk_norm: true
  num_experts: 4
  top_k: 2
  score_func: softmax
  route_norm: true
  route_scale: 1
  balance_loss_coeff: 0
  z_loss_coeff: 0
  load_balance_coeff: 0.001
  moe_inter_dim: 4
  num_shared_experts: 0
  dense_layers: [0]
  hf_assets_path: ""
training:
  dataset: random
  dataset_format: auto
  dataset_path: []
  shuffle: true
  document_separator: ~
  document_separator_position: end
  local_batch_size: 1
  global_batch_size: 4
  seq_len: 8
  steps: 6
  max_norm: 1
  mixed_precision_param: float32
  float8: false
  gradient_dtype: auto
  mixed_precision_reduce: float32
  dtype: float32
  loss_chunk_tokens: 0
optimizer:
  name: normuon
  lr: 0.05
  weight_decay: 0.01
  cautious_wd: false
  state_dtype: float32
  mu: 0.95
  nesterov: false
  adjust_lr: spectral_norm
  num_heads: ~
  orthogonalizer: polar_express
  ns_steps: 5
  ns_dtype: auto
  eps: 1e-08
  flatten: false
  split_sizes: []
  muon_beta2: 0.95
  groups: []
  companion:
    name: adamw
    lr: 0.05
    weight_decay: 0.01
    cautious_wd: false
    state_dtype: float32
    beta1: 0.9
    beta2: 0.95
    eps: 1e-08
lr_scheduler:
  warmup_steps: 2
  decay_ratio: ~
  decay_type: linear
  min_lr_factor: 0
  total_steps: ~
  weight_decay_type: constant
grad_scaler:
  enable: true
  init_scale: 65536
  growth_factor: 2
  backoff_factor: 0.5
  growth_interval: 2
  min_scale: 1
  max_consecutive_skips: 50
parallelism:
  data_parallel_replicate_degree: 1
  data_parallel_shard_degree: -1
  tensor_parallel_degree: 1
  expert_parallel_degree: 1
  expert_dispatch: auto
  expert_capacity_factor: ~
  fsdp_reshard_after_forward: default
activation_checkpoint:
  mode: none
  selective_ac_option: "2"
compile:
  cuda_graph: auto
  passes: ["transformer_block_bucketing"]
checkpoint:
  enable: true
  folder: "checkpoint"
  interval: 3
  keep_latest_k: 10
  async_mode: disabled
  load_step: -1
  exclude_from_loading: []
  initial_load_path: ""
  initial_load_model_only: true
  initial_load_in_hf: false
  last_save_model_only: false
  last_save_in_hf: false
  export_dtype: float32
  timeout_seconds: 3600
validation:
  enable: false
  dataset: files
  dataset_format: auto
  dataset_path: []
  local_batch_size: ~
  seq_len: ~
  freq: 10
  steps: -1
metrics:
  log_freq: 1
  enable_tensorboard: false
  save_tb_folder: "tb"
  log_norm_freq: 0
  norms_to_log: ["default"]
  norm_parameters: []
profiling:
  enable_profiling: false
  profile_freq: 10
comm:
  init_timeout_seconds: 300
  train_timeout_seconds: 100
debug:
  seed: 0
  deterministic: false
