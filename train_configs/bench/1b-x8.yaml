# The 1b-x8 job of benchmarks/meshes.py: rehearse it with --world_size=8.
job:
  dump_folder: outputs/bench/1b-x8

model:
  name: llama3
  flavor: 1b

training:
  dataset: random
  local_batch_size: 2
  seq_len: 2048
