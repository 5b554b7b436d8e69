#!/usr/bin/env bash
# Installs the build, moves the prefix, and uses it from outside the source tree: the program, the examples, the static
# library and the CPack archive. With --fetch it also builds the committed sources through FetchContent, which takes minutes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$(realpath "${RHEA_BUILD_DIR:-$root/build}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cmake --install "$build" --prefix first >/dev/null
mv first "moved prefix"
prefix="$work/moved prefix"
rhea=$prefix/bin/rhea
briefly=("--job.config_file=$prefix/share/rhea/train_configs/llama_debug.yaml" --training.steps=2)
plugins=(--job.plugins model_plugin/model_plugin.so optimizer_plugin/optimizer_plugin.so --model.name=neox)
outside() { cmake -S "$1" -B "$2" -G Ninja --log-level=WARNING "-DCMAKE_PREFIX_PATH=$prefix" "${@:3}" && cmake --build "$2"; }

"$rhea" --version
"$rhea" train "${briefly[@]}"
for example in embed model_plugin optimizer_plugin; do outside "$prefix/share/rhea/examples/$example" "$example"; done
embed/embed | grep '^loss 0\.0'
"$rhea" check "${briefly[@]}" "${plugins[@]}" --optimizer.name=sinkhorn
cp -r "$root/tests/package" source
outside source static
static/outside "${briefly[@]}" --optimizer.name=muon
static/outside "${briefly[@]}" "${plugins[@]}" --optimizer.name=laprop
if ldd "$rhea" embed/embed static/outside ./*/*.so | grep -F "$root/"; then
  echo "the package still needs the checkout" >&2
  exit 1
fi

# Without LibTorch, which would take minutes to compress.
cpack --config "$build/CPackConfig.cmake" -D "CPACK_INSTALL_CMAKE_PROJECTS=$build;rhea;rhea;/" -B archive >/dev/null
mkdir unpacked
tar -xf archive/*.tar.gz -C unpacked --strip-components=1
[[ ! -d $prefix/lib/rhea ]] || mv "$prefix/lib/rhea" unpacked/lib/
unpacked/bin/rhea train "${briefly[@]}"

if [[ ${1:-} == --fetch ]]; then
  torch=$(sed -n 's/^RHEA_TORCH_ROOT:[A-Z]*=//p' "$build/CMakeCache.txt")
  outside source fetched "-DRHEA_GIT_URL=file://$root" "-DRHEA_GIT_TAG=$(git -C "$root" rev-parse HEAD)" "-DRHEA_TORCH_ROOT=$torch"
  fetched/outside "${briefly[@]}" --job.plugins fetched/optimizer_plugin.so --optimizer.name=laprop
fi
echo "the package works"
