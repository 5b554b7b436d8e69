#!/usr/bin/env bash
# Sets up, builds if stale, and tests: ./run_tests.sh [ctest arguments]
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"

build all
# Gloo's ranks spin while they wait for each other. Under batch scheduling, multi-rank tests take half as long.
scheduler=()
if chrt --batch 0 true 2>/dev/null; then scheduler=(chrt --batch 0); fi
exec "${scheduler[@]}" ctest --test-dir "$RHEA_BUILD_DIR" --output-on-failure --parallel 2 "$@"
