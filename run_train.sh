#!/usr/bin/env bash
# Sets up, builds if stale, and trains: ./run_train.sh [--section.key=value ...]
#   CONFIG_FILE  the config (default: train_configs/llama_debug.yaml)
#   NGPU         ranks on this node (default: the visible GPUs, or 1); without a GPU they are CPU ranks
#   LOG_RANK     the ranks that print (default: 0)
#   NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT  for several nodes; under srun they are found
#   RHEA_IS_BUILT  if set, the build is not checked, which the nodes of a job would do one after another
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"

[[ -n ${RHEA_IS_BUILT:-} ]] || build rhea_cli
[[ ${RHEA_CUDA:-auto} != OFF ]] || export RHEA_DEVICE=${RHEA_DEVICE:-cpu}
arguments=("--job.config_file=${CONFIG_FILE:-$RHEA_ROOT/train_configs/llama_debug.yaml}" "$@")
for argument; do
  if [[ $argument == --help || $argument == -h ]]; then exec "$RHEA_BUILD_DIR/rhea" train "${arguments[@]}"; fi
done
# This also finds a bad config once, and not on every rank.
default_ranks=$("$RHEA_BUILD_DIR/rhea" ranks "${arguments[@]}")
NGPU=${NGPU:-$default_ranks} exec "$RHEA_ROOT/scripts/launch.sh" "$RHEA_BUILD_DIR/rhea" train "${arguments[@]}"
