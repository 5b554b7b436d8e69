# The 8b-x8 job of benchmarks/meshes.py: rehearse it with --world_size=8.
job:
  dump_folder: outputs/bench/8b-x8

model:
  name: llama3
  flavor: 8b

training:
  dataset: random
  local_batch_size: 1
  seq_len: 8192
