# Qwen2.5-1.5B's shape, with the batch of llmq's published benchmark.
job:
  dump_folder: outputs/bench/qwen-1.5b

model:
  name: llama3
  dim: 1536
  n_layers: 28
  n_heads: 12
  n_kv_heads: 2
  ffn_dim: 8960
  vocab_size: 151936
  tie_embeddings: true
  qkv_bias: true

training:
  dataset: random
  local_batch_size: 16
  global_batch_size: 512
  seq_len: 1024
  steps: 4
