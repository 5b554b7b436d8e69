#!/usr/bin/env bash
# Sets up, builds if stale, and tests: ./run_tests.sh [ctest arguments]
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"

build all
exec ctest --test-dir "$RHEA_BUILD_DIR" --output-on-failure --parallel 2 "$@"
