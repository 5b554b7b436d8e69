job: {device: cpu}
model: {dim: 8, n_layers: 2, n_heads: 2, ffn_dim: 6, vocab_size: 11}
training: {dataset: random, local_batch_size: 2, global_batch_size: 4, seq_len: 8, steps: 6}
optimizer: {name: soap, lr: 0.03, precondition_frequency: 2, eps: 1e-4}
lr_scheduler: {warmup_steps: 2}
