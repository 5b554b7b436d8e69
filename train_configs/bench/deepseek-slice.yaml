# The deepseek-slice workload of benchmarks/families.py.
job:
  dump_folder: outputs/bench/deepseek-slice

model:
  name: deepseek_v3
  flavor: 16b
  n_layers: 4

training:
  dataset: random
  local_batch_size: 4
  seq_len: 4096
  steps: 30
