# Qwen2.5-14B's shape on one GPU, with the batch of llmq's published benchmark.
job:
  dump_folder: outputs/bench/qwen-14b

model:
  name: llama3
  dim: 5120
  n_layers: 48
  n_heads: 40
  n_kv_heads: 8
  ffn_dim: 13824
  vocab_size: 152064
  qkv_bias: true

training:
  dataset: random
  local_batch_size: 2
  global_batch_size: 512
  seq_len: 1024
  steps: 4
  gradient_dtype: bfloat16
  enable_cpu_offload: true
  memory_limit_gib: 76

optimizer:
  master_bits: 24
  state_dtype: int8
