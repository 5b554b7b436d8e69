# The example model, for the example optimizers.
job: {device: cpu}
model: {name: neox, dim: 24, n_layers: 2, n_heads: 2, vocab_size: 67, cap: 0.2}
training: {dataset: random, local_batch_size: 1, global_batch_size: 4, seq_len: 12, steps: 6}
optimizer: {lr: 1e-2}
lr_scheduler: {warmup_steps: 2}
