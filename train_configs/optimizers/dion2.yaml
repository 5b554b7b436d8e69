# The 160m model under dion2. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/dion2

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: dion2
  lr: 0.004
  weight_decay: 0.1
  orthogonalizer: gram
  adjust_lr: rms_norm  # Gives the step AdamW's size, so that both can share a learning rate.
  fraction: 0.25

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
