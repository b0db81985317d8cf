"""Seeded mutations of CIFAR and idx files. Each must give rows, or an error that names the file.

The mutations run in a child process with capped memory and CPU time, so a crash or a runaway fails the test.
"""

import gzip
import io
import json
import os
import random
import resource
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from fixture_files import write_cifar10, write_cifar100, write_mnist

from mdpipe._readers.cifar import CIFAR10, CIFAR100, CifarReader
from mdpipe._readers.files import Location
from mdpipe._readers.mnist import MnistReader

ROUNDS = int(os.environ.get("MDPIPE_FUZZ_ROUNDS", "250"))
SPARE_BYTES = 200 * 2**20
EXTREMES = [b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\x20\0\0\x20"]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers and trailers hold the structure.
        reach = min(len(data), rng.choice([16, 200, 700, len(data)]))
        at = rng.randint(0, reach) if rng.random() < 0.7 else len(data) - rng.randint(0, reach)
        removed, added = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, rng.randbytes(1)),
                (4, rng.choice(EXTREMES)),
                (1, rng.choice([b"r", b"B", b"T", b"\x8e", b"\x95", b"\x96"]) + rng.choice(EXTREMES)),
                (0, rng.randbytes(rng.randint(1, 9))),
                (rng.randint(1, 9), b""),
                (len(data), b""),
            ]
        )
        data[at : at + removed] = added
    return bytes(data)


def archived(folder, layout):
    write_cifar10(folder / "inner", 2, layout=layout)
    content, buffer = next((folder / "inner").iterdir()), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        member = tarfile.TarInfo(f"batches/{content.name}")
        member.size = content.stat().st_size
        tar.addfile(member, io.BytesIO(content.read_bytes()))
    content.unlink()
    (folder / "cifar-10-x.tar.gz").write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def cifar10(folder):
    return CifarReader(CIFAR10, Location(folder), "all")


def mnist(folder):
    return MnistReader(Location(folder), "all")


CASES = {
    "cifar10 binary": (lambda folder: write_cifar10(folder, 2), cifar10),
    "cifar10 python": (lambda folder: write_cifar10(folder, 2, layout="python"), cifar10),
    "cifar100": (
        lambda folder: write_cifar100(folder, 2),
        lambda folder: CifarReader(CIFAR100, Location(folder), "all"),
    ),
    "archive binary": (lambda folder: archived(folder, "binary"), cifar10),
    "archive python": (lambda folder: archived(folder, "python"), cifar10),
    "idx": (lambda folder: write_mnist(folder, 3), mnist),
    "idx gzip": (lambda folder: write_mnist(folder, 3, compress=True), mnist),
}


def fuzz(folder, case):
    write, make_reader = CASES[case]
    write(folder)
    files = {path: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()}
    outcomes = Counter()
    for seed in range(ROUNDS):
        rng = random.Random(f"{case} {seed}")
        path, clean = rng.choice(list(files.items()))
        inside = path.suffix == ".gz" and rng.random() < 0.7
        path.write_bytes(
            gzip.compress(mutate(gzip.decompress(clean), rng), 1) if inside else mutate(clean, rng)
        )
        try:
            reader = make_reader(str(folder))
            columns = reader.read(np.arange(len(reader)), np.empty)
            assert {len(column) for column in columns} == {len(reader)}, (case, seed)
            outcomes["rows"] += 1
        except ValueError as error:
            assert str(path) in str(error), (case, seed)
            assert not isinstance(error.__cause__, MemoryError), (case, seed)
            outcomes["refused"] += 1
        path.write_bytes(clean)
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_damaged_files_give_rows_or_a_clear_error(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, __file__, tmp_path], env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    outcomes = json.loads(child.stdout)
    assert list(outcomes) == list(CASES)
    assert all(each["rows"] and each["refused"] for each in outcomes.values())


if __name__ == "__main__":
    import cv2  # noqa: F401  Its libraries must be mapped before the cap is set.

    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20 + ROUNDS // 25,) * 2)
    print(json.dumps({case: fuzz(Path(sys.argv[1]) / case, case) for case in CASES}))
