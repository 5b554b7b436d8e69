# The gemma3-slice workload of benchmarks/families.py.
job:
  dump_folder: outputs/bench/gemma3-slice

model:
  name: gemma3
  flavor: 4b
  n_layers: 6

training:
  dataset: random
  local_batch_size: 4
  seq_len: 4096
  steps: 30
