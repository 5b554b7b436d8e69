# A small mixture of experts that reads rhea's own sources as bytes.
job:
  description: MoE debug model
  dump_folder: outputs/moe_debug

model:
  name: moe
  flavor: debugmodel

training:
  dataset_path:
    - $CONFIG_DIR/../README.md
    - $CONFIG_DIR/../docs/*.md
    - $CONFIG_DIR/../{framework,kernels,models}/*/*.{h,cpp,cu}
  local_batch_size: 4
  seq_len: 128
  steps: 60

optimizer:
  name: adamw
  lr: 2e-3

lr_scheduler:
  warmup_steps: 5
  decay_ratio: 0.5

metrics:
  log_norm_freq: 20
  norm_parameters: [tok_embeddings, output, 'layers\.0\.moe']
