# The 160m workload of benchmarks/train_step.py.
job:
  dump_folder: outputs/bench/160m

model:
  name: llama3
  flavor: 160m

training:
  dataset: random
  local_batch_size: 32
  seq_len: 1024
  steps: 30
