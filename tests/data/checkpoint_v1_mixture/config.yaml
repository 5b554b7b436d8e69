job: {device: cpu}
model: {dim: 8, n_layers: 1, n_heads: 2, ffn_dim: 6, vocab_size: 64, tie_embeddings: true}
training:
  dataset_path:
    - {path: $CONFIG_DIR/squares.txt, weight: 0.5}
    - {path: $CONFIG_DIR/sums.txt, weight: 0.3}
    - {path: $CONFIG_DIR/binary.txt, weight: 0.2}
  local_batch_size: 2
  global_batch_size: 4
  seq_len: 8
  steps: 6
optimizer: {name: lion, lr: 0.03}
lr_scheduler: {warmup_steps: 2}
