# The 70b-x256 job of benchmarks/meshes.py: rehearse it with --world_size=256.
job:
  dump_folder: outputs/bench/70b-x256

model:
  name: llama3
  flavor: 70b
  n_layers: 16

training:
  dataset: random
  local_batch_size: 4
  seq_len: 8192

parallelism:
  tensor_parallel_degree: 8

activation_checkpoint:
  mode: full
