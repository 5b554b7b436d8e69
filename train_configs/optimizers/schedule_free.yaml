# The 160m model under schedule_free. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/schedule_free

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: schedule_free
  lr: 0.002
  weight_decay: 0.1
  beta2: 0.95

lr_scheduler:
  warmup_steps: 50
  decay_type: constant  # The average takes the place of a decay.
