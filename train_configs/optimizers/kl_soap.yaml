# The 160m model under kl_soap. benchmarks/tune_lr.py chose the learning rate.
job:
  dump_folder: outputs/optimizers/kl_soap

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 300

optimizer:
  name: kl_soap
  lr: 0.002
  weight_decay: 0.1
  beta2: 0.95

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
