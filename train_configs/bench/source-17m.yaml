# A small Llama on 52 M tokens of benchmarks/source_corpus.py, by which number formats are judged.
job:
  dump_folder: outputs/bench/source-17m

model:
  name: llama3
  dim: 384
  n_layers: 6
  n_heads: 6
  n_kv_heads: 6
  ffn_dim: 1024
  vocab_size: 8192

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
