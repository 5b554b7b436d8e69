#!/usr/bin/env bash
# Fuzzes rhea's parsers under AddressSanitizer and UBSan: tests/fuzz/run.sh [SECONDS [PARSER ...]]
# It needs a configured build, and clang with libFuzzer (CLANG; default clang++).
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
build=${RHEA_BUILD_DIR:-build} seconds=${1:-300} parsers=("${@:2}")
((${#parsers[@]})) || parsers=(tokens npy idx safetensors pickle manifest)

mkdir -p "$build/fuzz"
"${CLANG:-clang++}" -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  -D_GLIBCXX_ASSERTIONS -DFMT_HEADER_ONLY -I"$build/include" -Itests tests/fuzz/{fuzzer,parsers}.cpp \
  framework/base/{crc32c,json,text}.cpp framework/checkpoint/format/*.cpp framework/data/token_format.cpp \
  -o "$build/fuzz/fuzzer"
for parser in "${parsers[@]}"; do
  mkdir -p "$build/fuzz/$parser"
  echo "== $parser"
  RHEA_FUZZ=$parser "$build/fuzz/fuzzer" -max_total_time="$seconds" -malloc_limit_mb=64 -verbosity=0 \
    -print_final_stats=1 -artifact_prefix="$build/fuzz/$parser-" "$build/fuzz/$parser"
done
