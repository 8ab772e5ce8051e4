#!/bin/sh
# Run the GPU tests and then the demo with no network, from what `make wheels` downloaded. The
# wheels go into a temporary folder, so the machine's own packages stay as they are.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
if [ ! -d wheels ]; then
  echo "There is no wheels/ here. Run \`make wheels\` on a machine with a network, and copy it." >&2
  exit 2
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m pip install --quiet --no-index --no-deps --no-cache-dir --disable-pip-version-check \
  --target "$scratch/site" wheels/*.whl
export PYTHONPATH="$PWD:$scratch/site${PYTHONPATH:+:$PYTHONPATH}"
export TEST_DEVICE="${TEST_DEVICE:-cuda}" HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
status=0
"$python" -m pytest -p pytest_timeout tests/gpu "$@" || status=$?
"$python" -m stabsearch demo || status=$?
exit "$status"
