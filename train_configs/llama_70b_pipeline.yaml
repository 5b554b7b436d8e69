# Llama 3 70B on 64 GPUs of 80 GB: TP 4 inside each node, a pipeline of 8 across the nodes, and shard 2.
# Set training.dataset_path to files of Llama 3 tokens.
job:
  description: Llama 3 70B in a pipeline
  dump_folder: outputs/llama_70b_pipeline

model:
  name: llama3
  flavor: 70b

training:
  dataset_path: data/train
  local_batch_size: 64
  global_batch_size: 128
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
  tensor_parallel_degree: 4
  pipeline_parallel_degree: 8
  pipeline_parallel_schedule: 1F1B

activation_checkpoint:
  mode: auto

checkpoint:
  enable: true
  async_mode: async
  keep_latest_k: 3

metrics:
  log_freq: 10
  enable_tensorboard: true
