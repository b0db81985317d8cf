"""Reading rows straight from readers, as a worker does."""

import pickle

import numpy as np

from mdpipe._readers.contract import Unreadable


def shipped(reader):
    buffers = []
    data = pickle.dumps(reader, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


def read_all(reader):
    return shipped(reader).read(np.arange(len(reader)), np.empty)


def split_rows(reader, split, skip=0):
    """Each row as a tuple, and each unreadable one as its message."""
    rows = []
    for piece in reader.read(split, skip):
        rows += [str(piece.error)] if isinstance(piece, Unreadable) else zip(*piece, strict=True)
    return rows


def stream_rows(reader):
    """All rows. Also checks that each split's count, and seeking in it, agree with reading it."""
    reader, rows = shipped(reader), []
    for split in range(reader.num_splits):
        found = split_rows(reader, split)
        assert reader.count(split) == len(found)
        middle = (len(found) + 1) // 2
        assert repr(split_rows(reader, split, middle)) == repr(found[middle:])
        rows += found
    return rows
