# The 8b-slice workload of benchmarks/train_step.py.
job:
  dump_folder: outputs/bench/8b-slice

model:
  name: llama3
  flavor: 8b
  n_layers: 8

training:
  dataset: random
  local_batch_size: 1
  seq_len: 8192
  steps: 30
