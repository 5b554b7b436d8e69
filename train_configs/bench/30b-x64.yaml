# The 30b-x64 job of benchmarks/meshes.py: rehearse it with --world_size=64.
job:
  dump_folder: outputs/bench/30b-x64

model:
  name: moe
  flavor: 30b-a3b
  n_layers: 12

training:
  dataset: random
  local_batch_size: 2
  seq_len: 4096

parallelism:
  expert_parallel_degree: 8
