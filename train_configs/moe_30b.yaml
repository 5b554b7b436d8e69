# Qwen3-30B-A3B on two nodes of eight 80 GB GPUs. Set training.dataset_path to files of Qwen3 tokens.
job:
  description: MoE 30B-A3B
  dump_folder: outputs/moe_30b

model:
  name: moe
  flavor: 30b-a3b

training:
  dataset_path: data/train
  local_batch_size: 1
  global_batch_size: 512
  seq_len: 4096
  steps: 100_000

optimizer:
  name: adamw
  lr: 3e-4

lr_scheduler:
  warmup_steps: 2000
  decay_type: cosine
  min_lr_factor: 0.1

parallelism:
  expert_parallel_degree: 8   # The tokens stay inside a node.

checkpoint:
  enable: true
  async_mode: async
  keep_latest_k: 3

metrics:
  log_freq: 10
  enable_tensorboard: true
