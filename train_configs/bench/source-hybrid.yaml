# source-17m.yaml with a Gated DeltaNet in four of its six layers, and as many parameters.
job:
  dump_folder: outputs/bench/source-hybrid

model:
  name: qwen3_5
  dim: 384
  n_layers: 6
  n_heads: 6
  n_kv_heads: 6
  head_dim: 64
  ffn_dim: 896
  vocab_size: 8192
  tie_embeddings: false
  full_attention_interval: 3
  linear_key_heads: 3
  linear_value_heads: 3
  linear_key_dim: 128
  linear_value_dim: 128

training:
  dataset_path: data/source/train/train
  local_batch_size: 16
  global_batch_size: 32
  seq_len: 512
  steps: 3200

optimizer:
  lr: 0.0015

lr_scheduler:
  warmup_steps: 300
  decay_ratio: 0.5

validation:
  enable: true
  dataset_path: data/source/val/train
  local_batch_size: 64
  freq: 3200

metrics:
  log_freq: 100
