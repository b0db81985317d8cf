#!/usr/bin/env bash
# Runs the demo in an environment of its own. Arguments go to `python -m mdpipe.demo`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/_environment.sh"
prepare .venv-demo
exec "$python" -m mdpipe.demo "$@"
