"""Datasets for the DataLoader's tests, and a form of any batch that == compares exactly."""

import collections
import dataclasses
import os
import random

import numpy as np
import torch
from torch.utils import data

Point = collections.namedtuple("Point", "where name")


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    name: str


def exact(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense()
        content = dense.new_empty(dense.numel()).copy_(dense.reshape(-1)).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.layout, tuple(value.shape), value.requires_grad, content
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), exact(vars(value))
    if isinstance(value, dict):
        return type(value), [(key, exact(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exact(each) for each in value]
    return type(value), value


def image(i):
    """Large enough to be stacked in the slot."""
    return torch.arange(3 * 64 * 64, dtype=torch.float32).reshape(3, 64, 64) + i


class Rows(data.Dataset):
    def __init__(self, make=int, size=23):
        self.make = make
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class ManyAtOnce(Rows):
    def __getitems__(self, indices):
        return [(self.make(index), len(indices)) for index in indices]


class Shares(data.IterableDataset):
    """Each worker gives a share, and no two shares are equally long."""

    def __init__(self, make=int, size=7):
        self.make = make
        self.size = size

    def __iter__(self):
        info = data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return (self.make(worker + workers * i) for i in range(self.size * ((2 * worker + 1) % 5)))


class Whole(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))

    def __len__(self):
        return 10


def draws(i):
    return i, random.random(), np.random.rand(), torch.rand(()).item()


def pid(_):
    return os.getpid()


def values(batches):
    return [batch.tolist() for batch in batches]
