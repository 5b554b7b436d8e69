# The debug workload of benchmarks/train_step.py.
job:
  dump_folder: outputs/bench/debug

model:
  name: llama3
  flavor: debugmodel

training:
  dataset: random
  local_batch_size: 8
  seq_len: 2048
  steps: 30
