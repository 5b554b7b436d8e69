# The 160m model under scion. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/scion

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: scion
  lr: 0.032
  weight_decay: 0.02
  momentum: 0.1
  head:  # Its rule divides the step by sqrt(dim).
    lr: 2
    weight_decay: 0
  vector:
    lr: 0.002

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
