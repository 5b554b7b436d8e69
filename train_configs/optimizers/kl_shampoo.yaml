# The 160m model under kl_shampoo. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/kl_shampoo

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: kl_shampoo
  lr: 0.032
  weight_decay: 0.1
  beta2: 0.9
  hyperball: true  # Without it, the first steps are tiny until the eigenvalues have fallen from 0.1.
  companion: {lr_scale: 0.25}

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
