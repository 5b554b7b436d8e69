#!/usr/bin/env bash
# Compiles the CUDA sources for compute capabilities 80 and 100. The main build has 90.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"

folder=$RHEA_ROOT/build-other-gpus
cmake -S "$RHEA_ROOT" -B "$folder" -G Ninja --log-level=NOTICE "-DRHEA_TORCH_ROOT=$(find_torch)" "-DRHEA_CUDA_ARCH=80;100" \
  -DCMAKE_CUDA_FLAGS=-Xptxas=-O0 -DRHEA_WERROR=ON -DRHEA_BUILD_TESTS=OFF
mapfile -t objects < <(ninja -C "$folder" -t targets all | sed -n 's/: CUDA_COMPILER.*//p')
if ((${#objects[@]})); then ninja -C "$folder" "${objects[@]}"; else say "there is no CUDA toolkit, so nothing is compiled for other GPUs"; fi
