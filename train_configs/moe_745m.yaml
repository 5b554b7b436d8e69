# 745 M parameters, on the tokens and schedule of llama_160m.yaml. The README shows how to prepare the data.
job:
  description: MoE 745m
  dump_folder: outputs/moe_745m

model:
  name: moe
  flavor: 745m
  balance_loss_coeff: 0.03

training:
  dataset_path: data/gcide/train
  local_batch_size: 32
  seq_len: 1024
  steps: 300

optimizer:
  name: adamw
  lr: 1e-3
  weight_decay: 0.1

lr_scheduler:
  warmup_steps: 50
  decay_ratio: 0.5
