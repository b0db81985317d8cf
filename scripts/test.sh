#!/usr/bin/env bash
# Runs the tests in an environment of their own. Arguments go to pytest, which runs in the checkout's root.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/_environment.sh"
prepare .venv-test "[test]"
cd "$root"
exec "$python" -m pytest "$@"
