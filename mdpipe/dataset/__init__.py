"""Datasets, their iterators, and the training loop."""

from mdpipe.dataset._dataset import Dataset, mix, zip
from mdpipe.dataset._iterator import Iterator
from mdpipe.dataset._serial import deserialize, serialize
from mdpipe.dataset._train import EpochResult, TrainResult, train

__all__ = [
    "Dataset",
    "EpochResult",
    "Iterator",
    "TrainResult",
    "deserialize",
    "mix",
    "serialize",
    "train",
    "zip",
]
