# docs/fine-tuning.md prepares the files that this names. The model's options come from its folder.
job:
  dump_folder: outputs/smollm2

checkpoint:
  enable: true
  initial_load_path: data/smollm2
  initial_load_in_hf: true
  last_save_model_only: true

training:
  dataset_path: data/chat/train
  seq_len: 128
  local_batch_size: 1
  global_batch_size: 2
  steps: 8

optimizer:
  lr: 1e-4

lr_scheduler:
  warmup_steps: 1

validation:
  enable: true
  freq: 4
  dataset_path: data/chat/val
  tasks: data/tasks
