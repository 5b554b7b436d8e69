# shellcheck shell=bash
# Functions that install what rhea needs and build it. With everything present they use no network.
#   LIBTORCH        a LibTorch folder to use           RHEA_BUILD_DIR  where to build (default: build)
#   RHEA_CUDA       auto, ON or OFF                    RHEA_CUDA_ARCH  compute capabilities, such as "80;90"
#   RHEA_CMAKE_ARGS further arguments for CMake

RHEA_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
RHEA_BUILD_DIR=${RHEA_BUILD_DIR:-$RHEA_ROOT/build}
readonly TORCH_VERSION=2.11.0

say() { printf 'rhea: %s\n' "$*" >&2; }
die() {
  say "$1"
  exit "${2:-1}"
}
have() { command -v "$1" >/dev/null; }

have_header() {
  local folders folder
  IFS=: read -ra folders <<<"/usr:/usr/local:${CONDA_PREFIX:-}:${CMAKE_PREFIX_PATH:-}"
  for folder in "${folders[@]}"; do
    [[ -f $folder/include/$1 ]] && return
  done
  return 1
}

# Installs Debian packages, or prints the one command that would.
install_packages() {
  (($#)) || return 0
  have apt-get || die "install your distribution's equivalents of these Debian packages, and run this again: $*"
  local as_root=()
  if (($(id -u) != 0)); then
    sudo -n true 2>/dev/null || die "some packages are missing. Run this, and then try again:"$'\n'"  sudo apt-get install -y $*"
    as_root=(sudo -n)
  fi
  say "installing $*"
  "${as_root[@]}" apt-get update -qq || say "could not refresh the package lists; trying the ones at hand"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

install_build_packages() {
  local missing=()
  have "${CXX:-c++}" || missing+=(g++)
  have cmake || missing+=(cmake)
  have ninja || missing+=(ninja-build)
  have_header yaml-cpp/yaml.h || missing+=(libyaml-cpp-dev)
  have_header toml++/toml.h || missing+=(libtomlplusplus-dev)
  have_header spdlog/spdlog.h || missing+=(libspdlog-dev)
  have_header nlohmann/json.hpp || missing+=(nlohmann-json3-dev)
  have_header gtest/gtest.h || missing+=(libgtest-dev)
  find_torch >/dev/null || python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
  # ccache only saves time, so its absence alone installs nothing.
  ((${#missing[@]} == 0)) || have ccache || missing+=(ccache)
  install_packages "${missing[@]}"
}

# Prints the CUDA version, such as 12.4, that LibTorch must match. That is nvcc's if there is a GPU to build for.
wanted_cuda() {
  [[ ${RHEA_CUDA:-auto} != OFF ]] && nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU 0' || return 0
  local nvcc
  for nvcc in ${CUDA_HOME:+"$CUDA_HOME/bin/nvcc"} nvcc /usr/local/cuda/bin/nvcc; do
    "$nvcc" --version 2>/dev/null | sed -n 's/.*release \([0-9]*\.[0-9]*\).*/\1/p' | grep . && return
  done
  echo none
}

require_cuda_toolkit() {
  local cuda
  cuda=$(wanted_cuda)
  [[ $cuda =~ ^(|1[2-9]\..*)$ ]] && return
  die "this machine has a GPU, but no nvcc of CUDA 12 or newer (found: $cuda). Install the CUDA toolkit, or set CUDA_HOME to it. RHEA_CUDA=OFF builds for the CPU." 2
}

matches_cuda() {
  local cuda
  cuda=$(wanted_cuda)
  [[ -z $cuda ]] || grep -qaE "libcudart[-0-9a-f]*\.so\.${cuda%.*}" "$1/lib/libc10_cuda.so" 2>/dev/null
}

is_usable_torch() {
  local version
  version=$(sed -n 's/^set(PACKAGE_VERSION "\(.*\)")/\1/p' "$1/share/cmake/Torch/TorchConfigVersion.cmake" 2>/dev/null)
  [[ -n $version ]] && printf '%s\n' "$TORCH_VERSION" "$version" | sort --version-sort --check=quiet
}

# Locates the package without importing it, which would take seconds.
torch_of_python() {
  "$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])' 2>/dev/null || true
}

find_torch() {
  local folder prefixes
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  for folder in "${LIBTORCH:-}" "$RHEA_ROOT"/.venv/lib/python*/site-packages/torch "$(torch_of_python python3)" \
    "${prefixes[@]}" /opt/libtorch /usr/local/libtorch /usr/local; do
    if [[ -n $folder ]] && is_usable_torch "$folder" && matches_cuda "$folder"; then
      (cd "$folder" && pwd)
      return
    fi
  done
  return 1
}

install_torch() {
  say "installing torch $TORCH_VERSION into $RHEA_ROOT/.venv (about 3 GB to download)"
  python3 -m venv "$RHEA_ROOT/.venv"
  # PyPI's torch is built for CUDA 13. The builds for CUDA 12 are on PyTorch's own index.
  local wanted request cuda build=cu128
  cuda=$(wanted_cuda)
  if [[ $cuda == 12.* ]]; then
    ((${cuda#*.} >= 8)) || build=cu126
    request=("torch==$TORCH_VERSION+$build" --index-url "https://download.pytorch.org/whl/$build")
    "$RHEA_ROOT/.venv/bin/pip" install --quiet "${request[@]}" >&2 && return
    die "nvcc is from CUDA $cuda, and the torch for it could not be installed. Run this, or install the CUDA 13 toolkit:"$'\n'"  $RHEA_ROOT/.venv/bin/pip install ${request[*]}"
  fi
  for wanted in "==$TORCH_VERSION" "==2.11.*" "==2.12.*" "==2.13.*" ">=$TORCH_VERSION"; do
    if "$RHEA_ROOT/.venv/bin/pip" install --quiet "torch$wanted" >&2; then
      # The NCCL that torch 2.11 brings hangs between aarch64 hosts.
      [[ $(uname -m) != aarch64 ]] || "$RHEA_ROOT/.venv/bin/pip" install --quiet --no-deps 'nvidia-nccl-cu13>=2.29.3' >&2
      return
    fi
    say "torch$wanted could not be installed; trying the next nearest"
  done
  die "could not install torch. Set LIBTORCH to a LibTorch of $TORCH_VERSION or newer."
}

# A folder that was configured on a login node may be for the CPU, or for other GPUs than this node has.
is_built_for_these_gpus() {
  [[ -n $(wanted_cuda) ]] || return 0
  local cache=$RHEA_BUILD_DIR/CMakeCache.txt capability
  grep -qs '^RHEA_WITH_CUDA:INTERNAL=ON' "$cache" || return 1
  [[ -z ${RHEA_CUDA_ARCH:-} ]] || return 0
  for capability in $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d .); do
    grep -qE "^RHEA_ARCHITECTURES:INTERNAL=(.*;)?$capability(;|$)" "$cache" || return 1
  done
}

# Builds the named targets if they are stale. A lock keeps the nodes of one job from building in one folder at once.
build() (
  [[ -z ${LIBTORCH:-} ]] || is_usable_torch "$LIBTORCH" || die "LIBTORCH=$LIBTORCH is not a LibTorch of 2.11 or newer" 2
  require_cuda_toolkit
  [[ -z ${LIBTORCH:-} ]] || matches_cuda "$LIBTORCH" ||
    die "LIBTORCH=$LIBTORCH is not built for nvcc's CUDA $(wanted_cuda). Use one that is, or set RHEA_CUDA=OFF." 2
  mkdir -p "$RHEA_BUILD_DIR"
  exec 9>"$RHEA_BUILD_DIR/.lock"
  flock 9 2>/dev/null || true
  install_build_packages
  find_torch >/dev/null || install_torch
  find_torch >/dev/null || die "the installed torch is not built for nvcc's CUDA $(wanted_cuda). Set LIBTORCH to one that is."

  local extra arguments stamp=$RHEA_BUILD_DIR/.arguments
  read -ra extra <<<"${RHEA_CMAKE_ARGS:-}"
  arguments=("-DRHEA_TORCH_ROOT=$(find_torch)" "-DRHEA_CUDA=${RHEA_CUDA:-auto}" "-DRHEA_CUDA_ARCH=${RHEA_CUDA_ARCH:-}" "${extra[@]}")
  if [[ ! -f $stamp || $(<"$stamp") != "${arguments[*]}" ]] || ! is_built_for_these_gpus; then
    cmake -S "$RHEA_ROOT" -B "$RHEA_BUILD_DIR" -G Ninja --log-level=NOTICE "${arguments[@]}" >&2
    echo "${arguments[*]}" >"$stamp"
  fi
  cmake --build "$RHEA_BUILD_DIR" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@" |
    { grep --line-buffered -vE '^ninja: no work|Re-checking globbed' || true; } >&2
)
