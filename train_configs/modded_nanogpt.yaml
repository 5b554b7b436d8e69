# The Muon baseline of modded-nanogpt's optimizer benchmark (track 3), which aims at a validation loss of 3.28 in few
# steps. The paths are those of its FineWeb files. docs/models.md lists what differs.
job:
  description: modded-nanogpt, track 3
  dump_folder: outputs/modded_nanogpt

model:
  name: modded_nanogpt
  flavor: 124m

training:
  dataset_path: data/fineweb10B/fineweb_train_*.bin
  shuffle: false
  local_batch_size: 64
  global_batch_size: 512
  seq_len: 1024
  steps: 3375
  max_norm: 0

optimizer:
  name: muon
  lr: 0.025
  weight_decay: 0.025
  nesterov: true
  adjust_lr: none
  groups:
    # Its eps of 1e-10 is for a loss that sums over a step's 524,288 tokens, and rhea's loss is their mean.
    - {roles: embedding, name: adamw, lr: 0.3, beta1: 0.8, eps: 1.9e-16, weight_decay: 0}
    - {roles: head, name: adamw, lr: 0.003125, beta1: 0.8, eps: 1.9e-16, weight_decay: 0}
    - {roles: vector, name: adamw, lr: 0.01, beta1: 0.8, eps: 1.9e-16, weight_decay: 0}
    # Its step grows by sqrt(rows / columns) only where that is above 1.
    - {pattern: 'feed_forward\.w1\.weight', name: muon, adjust_lr: spectral_norm}

lr_scheduler:
  warmup_steps: 0
  decay_ratio: 0.7

validation:
  enable: true
  dataset_path: data/fineweb10B/fineweb_val_*.bin
  steps: 20
  freq: 125
