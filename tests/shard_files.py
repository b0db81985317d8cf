"""Tar shards for tests, written by `tarfile`."""

import io
import tarfile


def tar_bytes(members, format=tarfile.PAX_FORMAT, mode="w"):
    """`members` holds (name, content), or TarInfos that have none. Each gets a pax header for its time."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=mode, format=format) as file:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                file.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size, info.mtime = len(member[1]), 1.5
            file.addfile(info, io.BytesIO(member[1]))
    return archive.getvalue()


def numbered(numbers, size=0):
    """Samples whose `cls` is their number, with `size` bytes or a few more in `bin`."""
    for number in numbers:
        yield f"{number:05}.cls", b"%d" % number
        yield f"{number:05}.bin", bytes([number % 256]) * (size + number % 700)


def write_shards(folder, shards, rows, size=0, suffix=".tar", mode="w"):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"s-{shard:03}{suffix}" for shard in range(shards)]
    for shard, path in enumerate(paths):
        path.write_bytes(tar_bytes(numbered(range(shard * rows, (shard + 1) * rows), size), mode=mode))
    return paths


def special(name, kind, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info
