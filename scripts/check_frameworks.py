#!/usr/bin/env python3
"""Train under Lightning, Accelerate, JAX and MindSpore, each in an environment of its own.

It also runs the tests that CI skips for want of torchvision. A test that skips here fails the check,
unless it needs a GPU.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmark import environments

# For each environment: its packages, and pytest's arguments.
CHECKS = {
    "trainers": (
        ("torch==2.13.0", "lightning", "accelerate", "datasets", "pillow"),
        ("test_under_trainers.py", "test_huggingface_source.py"),
    ),
    "jax": (("jax",), ("test_under_jax.py",)),
    "mindspore": (("mindspore==2.10.0", "numpy<2", "pyarrow<23"), ("test_under_mindspore.py",)),
    "torchvision": (("torchvision", "albumentations"), ("test_loader_behaviour.py", "-k", "transforms_draw")),
}


def check(name: str, root: Path) -> bool:
    packages, arguments = CHECKS[name]
    wanted = (*packages, *environments.mdpipe_requirements(), "pytest", "pytest-timeout")
    python = environments.ensure(root, name, wanted)
    variables = environments.variables() | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    command = [python, "-m", "pytest", "-m", "slow", "-q", "-rsfEP", "--show-capture=stdout", "--tb=short"]
    folder = environments.REPOSITORY / "tests" / "frameworks"
    print(f"== {name}", flush=True)
    done = subprocess.run(
        [*command, "--disable-warnings", *arguments],
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(done.stdout, flush=True)
    skipped = [line for line in done.stdout.splitlines() if line.startswith("SKIPPED") and "GPU" not in line]
    return done.returncode == 0 and not skipped


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CHECKS)}; by default all")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument(
        "--envs", type=Path, default=cache / "mdpipe" / "frameworks", help="where they are kept"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"there is no check named {min(unknown)!r}")
    failed = [name for name in options.names or CHECKS if not check(name, options.envs.absolute())]
    print(f"Failed: {', '.join(failed)}" if failed else "All passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
