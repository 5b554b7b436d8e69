# Qwen2.5-7B's shape on one GPU, with the batch of llmq's published benchmark.
job:
  dump_folder: outputs/bench/qwen-7b

model:
  name: llama3
  dim: 3584
  n_layers: 28
  n_heads: 28
  n_kv_heads: 4
  ffn_dim: 18944
  vocab_size: 152064
  qkv_bias: true

training:
  dataset: random
  local_batch_size: 4
  global_batch_size: 512
  seq_len: 1024
  steps: 4
  gradient_dtype: bfloat16
  memory_limit_gib: 76

optimizer:
  master_bits: 24
  state_dtype: int8
