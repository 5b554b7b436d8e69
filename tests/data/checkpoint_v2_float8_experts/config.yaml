job: {device: cpu}
model: {name: moe, dim: 16, n_layers: 2, n_heads: 2, ffn_dim: 16, vocab_size: 16, num_experts: 2, top_k: 1, route_norm: false, moe_inter_dim: 16, dense_layers: [0], load_balance_coeff: 0.02}
training: {dataset: random, local_batch_size: 2, global_batch_size: 4, seq_len: 8, steps: 6, float8: true, float8_head: true}
optimizer: {name: lion, lr: 0.01}
lr_scheduler: {warmup_steps: 2}
