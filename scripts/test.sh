#!/usr/bin/env bash
# Runs the tests in an environment of their own. Arguments go to pytest, which runs in the checkout's root.
# Three files run at a time; `-n 0` runs them in one process, as a debugger needs.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/_environment.sh"
prepare .venv-test "[test]"
cd "$root"
exec "$python" -m pytest -n 3 --dist loadfile --no-loadscope-reorder "$@"
