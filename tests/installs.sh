#!/usr/bin/env bash
# Installs Sparring in a new environment outside the checkout, and runs the demo there: from the wheel that `make wheel`
# left in dist/, with no compiler on the path, and from the last commit by its git URL. CI leaves this out.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
wheel=$(ls "$repository"/dist/sparring-*manylinux*.whl)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$repository"/examples/{hmm_demo,text_files}.py .
python3 -m venv user

run_demo() {
  PATH=$work/user/bin sparring info
  PATH=$work/user/bin python hmm_demo.py --steps 100
}

echo "== $wheel"
PATH=$work/user/bin pip install --quiet --no-compile --only-binary :all: "$wheel" charset-normalizer
run_demo

echo "== git+file://$repository"
user/bin/pip install --quiet --force-reinstall --no-deps "git+file://$repository"
run_demo
