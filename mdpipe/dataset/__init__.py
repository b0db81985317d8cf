"""Datasets, their iterators, and the training loop."""

import typing as _typing

from mdpipe._util import lazy as _lazy

if _typing.TYPE_CHECKING:
    from mdpipe.dataset._dataset import Dataset as Dataset
    from mdpipe.dataset._dataset import mix as mix
    from mdpipe.dataset._dataset import zip as zip
    from mdpipe.dataset._iterator import Iterator as Iterator
    from mdpipe.dataset._serial import deserialize as deserialize
    from mdpipe.dataset._serial import serialize as serialize
    from mdpipe.dataset._train import EpochResult as EpochResult
    from mdpipe.dataset._train import TrainResult as TrainResult
    from mdpipe.dataset._train import train as train
else:
    __getattr__ = _lazy.exports(
        globals(),
        {
            "_dataset": "Dataset mix zip",
            "_iterator": "Iterator",
            "_serial": "deserialize serialize",
            "_train": "EpochResult TrainResult train",
        },
    )
