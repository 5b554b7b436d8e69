# All that building rhea takes, CUDA's compiler included, for a machine where you are not root. See docs/install.md.
name: rhea
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - gcc=13
  - gxx=13
  - cmake
  - ninja
  - ccache
  - yaml-cpp
  - spdlog
  - nlohmann_json
  - tomlplusplus
  - gtest
  - cuda-version=13.0 # That of torch on PyPI.
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - pip:
      - torch==2.11.0
      - -r scripts/requirements.txt
