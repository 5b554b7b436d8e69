# Llama 3 8B at 131,072 tokens, on one node of eight 80 GB GPUs. Set training.dataset_path to files of Llama 3 tokens.
job:
  description: Llama 3 8B, long context
  dump_folder: outputs/llama_8b_128k

model:
  name: llama3
  flavor: 8b

training:
  dataset_path: data/train
  local_batch_size: 1
  global_batch_size: 8
  seq_len: 131_072
  document_separator: 128001
  steps: 100_000

optimizer:
  name: adamw
  lr: 3e-4

lr_scheduler:
  warmup_steps: 2000
  decay_type: cosine
  min_lr_factor: 0.1

parallelism:
  data_parallel_shard_degree: -1
  context_parallel_degree: 8

activation_checkpoint:
  mode: auto

checkpoint:
  enable: true
  async_mode: async
  keep_latest_k: 3

metrics:
  log_freq: 10
  enable_tensorboard: true
