# The 1b workload of benchmarks/train_step.py.
job:
  dump_folder: outputs/bench/1b

model:
  name: llama3
  flavor: 1b

training:
  dataset: random
  local_batch_size: 8
  seq_len: 2048
  steps: 30
