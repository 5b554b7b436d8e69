# 162 M parameters on GPT-2 tokens. The README shows how to prepare the data.
job:
  description: Llama 160m
  dump_folder: outputs/llama_160m

model:
  name: llama3
  flavor: 160m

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

validation:
  enable: true
  dataset_path: data/gcide/val
  freq: 100
