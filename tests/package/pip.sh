#!/usr/bin/env bash
# Installs the committed sources in each way that is named (wheel, folder, git; by default all), into a clean virtual
# environment. Then it removes the checkout, and trains. Each way is a whole build.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m venv env
PATH=$work/env/bin:$PATH

(($#)) || set -- wheel folder git
for way; do
  git clone --quiet "$root" checkout
  case $way in
    wheel) pip wheel --quiet --no-deps ./checkout && pip install --quiet rhea-*.whl ;;
    folder) pip install --quiet ./checkout ;;
    git) pip install --quiet "git+file://$work/checkout" ;;
  esac
  rm -rf checkout
  rhea --version
  rhea train "--job.config_file=$(rhea prefix)/share/rhea/train_configs/llama_debug.yaml" --training.steps=3
  python -c 'import rhea; rhea.Trainer(rhea.configs / "llama_debug.yaml", {"training.steps": 3}, quiet=True).train()'
  ldd "$(rhea prefix)/lib/librhea.so" | awk '/lib(spdlog|fmt|yaml-cpp)/ && !/site-packages/ { print "not carried:", $0; exit 1 }'
  pip uninstall --quiet --yes rhea
  echo "installing by $way works"
done
