# The nanochat workload of benchmarks/families.py. Add --job.plugins=build/nanochat.so.
job:
  dump_folder: outputs/bench/nanochat

model:
  name: nanochat
  flavor: d20

training:
  dataset: random
  local_batch_size: 16
  seq_len: 2048
  steps: 30
