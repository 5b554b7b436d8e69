# Llama 3 70B on 256 GPUs of 80 GB: TP inside each node, and sharding across the nodes.
# Set training.dataset_path to files of Llama 3 tokens.
job:
  description: Llama 3 70B
  dump_folder: outputs/llama_70b

model:
  name: llama3
  flavor: 70b

training:
  dataset_path: data/train
  local_batch_size: 4
  global_batch_size: 512
  seq_len: 8192
  steps: 100_000

optimizer:
  name: adamw
  lr: 1.5e-4

lr_scheduler:
  warmup_steps: 2000
  decay_type: cosine
  min_lr_factor: 0.1

parallelism:
  data_parallel_shard_degree: -1
  tensor_parallel_degree: 8

activation_checkpoint:
  mode: auto

checkpoint:
  enable: true
  async_mode: async
  keep_latest_k: 3

metrics:
  log_freq: 10
  enable_tensorboard: true
