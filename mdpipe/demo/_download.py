"""Fetches the official CIFAR-10 archive into the user's cache."""

from __future__ import annotations

import hashlib
import http.client
import os
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from pathlib import Path, PurePosixPath

from tqdm import tqdm

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
SIZE_BYTES = 170_052_171
FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_SILENCE_LIMIT_S = 60


def cache_folder() -> Path:
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual) / "mdpipe" / "cifar-10-batches-bin"


def is_cached() -> bool:
    return all((cache_folder() / name).is_file() for name in FILES)


def _fetch(archive: Path) -> None:
    digest = hashlib.sha256()
    try:
        with (
            urllib.request.urlopen(URL, timeout=_SILENCE_LIMIT_S) as response,
            open(archive, "wb") as file,
            tqdm(total=SIZE_BYTES, desc="CIFAR-10", unit="B", unit_scale=True) as bar,
        ):
            while file.tell() <= SIZE_BYTES and (block := response.read(1 << 16)):
                file.write(block)
                digest.update(block)
                bar.update(len(block))
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"could not download {URL}: {error}. With a copy on disk, use --data DIR") from error
    if (size := archive.stat().st_size) < SIZE_BYTES:
        raise OSError(f"{URL} ended after {size:,} of {SIZE_BYTES:,} bytes; nothing was kept")
    if digest.hexdigest() != SHA256:
        raise OSError(f"{URL} fails its checksum (SHA-256 {SHA256}); nothing was kept")


def download() -> None:
    """Each file appears whole, and only from an archive that passed the checksum."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
        _fetch(Path(scratch, "archive"))
        with tarfile.open(Path(scratch, "archive"), "r|gz") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in FILES and (content := archive.extractfile(member)):
                    with open(Path(scratch, name), "wb") as file:
                        shutil.copyfileobj(content, file)
                        file.flush()
                        os.fsync(file.fileno())
        for name in FILES:
            os.replace(Path(scratch, name), folder / name)
