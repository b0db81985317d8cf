"""mdpipe.torch.DataLoader beside torch's: the workloads `torchvision` and `remote` of `bench.py peers`.

Other options, such as --rounds and --envs, are passed on to that command.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile

from .environments import REPOSITORY

WORKLOADS = {"cifar224": "torchvision", "remote": "remote"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench.py loader", description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, help="one workload; the docs are left alone")
    parser.add_argument("--no-write", action="store_true", help="leave the docs alone")
    chosen, passed_on = parser.parse_known_args()
    names = [WORKLOADS[chosen.only]] if chosen.only else WORKLOADS.values()
    command = [sys.executable, REPOSITORY / "scripts" / "bench.py", "peers", "--workloads", *names]
    with tempfile.TemporaryDirectory() as scratch:
        # A workload's entry in the docs is replaced whole, so a run that writes has all of its loaders.
        if chosen.only or chosen.no_write:
            command += ["--out", scratch, "--loaders", "mdpipe", "drop-in", "torch", "control"]
        return subprocess.run([*command, *passed_on], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
