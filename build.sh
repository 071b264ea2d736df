#!/usr/bin/env bash
# See `bash build.sh --help`. The work is in build_support/.
set -euo pipefail

python=$(command -v "${PYTHON:-python3}") || {
    echo "mindspeed_ops: error: ${PYTHON:-python3} was not found; set PYTHON to Python 3.10 or later" >&2
    exit 1
}
[[ $python == /* ]] || python=$PWD/$python
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || {
    echo "mindspeed_ops: error: $python is older than Python 3.10; set PYTHON to a newer one" >&2
    exit 1
}

export MINDSPEED_BUILD_CALLER=$PWD
cd -- "$(dirname -- "${BASH_SOURCE[0]}")"
exec "$python" -m build_support "$@"
