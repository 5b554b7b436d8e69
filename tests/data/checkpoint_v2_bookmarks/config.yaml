job: {device: cpu}
model: {dim: 8, n_layers: 1, n_heads: 2, ffn_dim: 6, vocab_size: 12, tie_embeddings: true}
training:
  dataset_path:
    - {path: $CONFIG_DIR/chat/train, weight: 0.3}
    - {path: $CONFIG_DIR/text/train, weight: 0.7}
  local_batch_size: 2
  global_batch_size: 4
  seq_len: 16
  steps: 6
optimizer: {name: lion, lr: 0.03}
lr_scheduler: {warmup_steps: 2}
