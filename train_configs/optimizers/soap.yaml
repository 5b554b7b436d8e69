# The 160m model under soap. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/soap

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: soap
  lr: 0.004
  weight_decay: 0.1

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
