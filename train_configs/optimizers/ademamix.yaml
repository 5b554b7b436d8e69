# The 160m model under ademamix. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/ademamix

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: ademamix
  lr: 0.001
  weight_decay: 0.1
  beta2: 0.95
  beta3: 0.99
  alpha_warmup: 300
  beta3_warmup: 300

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
