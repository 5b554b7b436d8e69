# The moe workload of benchmarks/train_step.py.
job:
  dump_folder: outputs/bench/moe

model:
  name: moe
  flavor: 745m

training:
  dataset: random
  local_batch_size: 8
  seq_len: 2048
  steps: 30
