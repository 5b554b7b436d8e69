# The gpt-oss-slice workload of benchmarks/families.py.
job:
  dump_folder: outputs/bench/gpt-oss-slice

model:
  name: gpt_oss
  flavor: 20b
  n_layers: 2

training:
  dataset: random
  local_batch_size: 2
  seq_len: 4096
  steps: 30
