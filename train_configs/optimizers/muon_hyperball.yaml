# The 160m model under muon with Hyperball. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/muon_hyperball

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: muon
  lr: 0.064
  weight_decay: 0.1
  orthogonalizer: gram
  nesterov: true
  hyperball: true
  companion: {lr_scale: 0.25}

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
