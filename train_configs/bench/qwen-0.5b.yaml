# Qwen2.5-0.5B's shape, with the batch of llmq's published benchmark.
job:
  dump_folder: outputs/bench/qwen-0.5b

model:
  name: llama3
  dim: 896
  n_layers: 24
  n_heads: 14
  n_kv_heads: 2
  ffn_dim: 4864
  vocab_size: 151936
  tie_embeddings: true
  qkv_bias: true

training:
  dataset: random
  local_batch_size: 32
  global_batch_size: 512
  seq_len: 1024
  steps: 4
