job: {device: cpu}
model: {dim: 16, n_layers: 2, n_heads: 2, ffn_dim: 16, vocab_size: 16, tie_embeddings: true, mlp_bias: true}
training: {dataset: random, local_batch_size: 2, global_batch_size: 2, seq_len: 16, steps: 6, float8: true, float8_head: true}
optimizer: {name: lion, lr: 0.01}
lr_scheduler: {warmup_steps: 2}
