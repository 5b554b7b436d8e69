job: {device: cpu}
model: {name: moe, dim: 8, n_layers: 2, n_heads: 2, vocab_size: 11, num_experts: 4, moe_inter_dim: 4, load_balance_coeff: 0.02}
training: {dataset: random, local_batch_size: 2, global_batch_size: 4, seq_len: 8, steps: 6}
optimizer: {name: adamw, lr: 0.03}
lr_scheduler: {warmup_steps: 2}
