#!/usr/bin/env bash
# Installs the committed tree as a wheel and from git, and runs the main job from elsewhere.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$root" source
"$BUILD" -m build --outdir dist source >/dev/null
"$PYTHON" -m venv venv
venv/bin/pip install -q "$TORCH"
for package in "$(echo dist/*.whl)[torch]" "git+file://$root"; do
    venv/bin/pip install -q "$package"
    venv/bin/qregistry methods | grep -q mixed_nvfp4
    venv/bin/qregistry generate HuggingFaceTB/SmolLM2-135M-Instruct --quantization wint4 \
        --prompt "The capital of France is" --max-new-tokens 12
    venv/bin/pip uninstall -qy qregistry
done
