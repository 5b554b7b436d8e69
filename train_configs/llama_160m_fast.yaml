# The quickest recipe tried for the 160m model on the README's corpus.
job:
  dump_folder: outputs/llama_160m_fast

model:
  name: llama3
  flavor: 160m

training:
  dataset_path: data/gcide/train
  local_batch_size: 16
  seq_len: 1024
  steps: 470
  float8: true

optimizer:
  name: normuon
  lr: 0.004
  weight_decay: 0.1
  orthogonalizer: gram
  adjust_lr: rms_norm
  nesterov: true
  mu: [[1, 0.85], [200, 0.95]]
  groups:
    # The embedding starts with entries of about 1, which the main rate would hardly move.
    - {roles: embedding, name: adamw, lr: 0.1, weight_decay: 0}

lr_scheduler:
  warmup_steps: 20
  decay_ratio: 0.7
