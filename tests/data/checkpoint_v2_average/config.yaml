job: {device: cpu}
model: {dim: 8, n_layers: 1, n_heads: 2, ffn_dim: 6, vocab_size: 11}
training: {dataset: random, local_batch_size: 2, global_batch_size: 4, seq_len: 8, steps: 6, spike_factor: 5}
optimizer: {name: adamw, lr: 0.03, state_dtype: bfloat16, ema: {horizon: 4}}
lr_scheduler: {warmup_steps: 2}
validation: {enable: true, dataset: random, steps: 2, freq: 1}
