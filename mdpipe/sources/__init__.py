"""Datasets that read rows from somewhere."""

from mdpipe.sources._arrow import ArrowDataset, ParquetDataset
from mdpipe.sources._base import Shuffle
from mdpipe.sources._cifar import Cifar10Dataset, Cifar100Dataset
from mdpipe.sources._folder import ImageFolderDataset
from mdpipe.sources._generator import GeneratorDataset
from mdpipe.sources._huggingface import HuggingFaceDataset
from mdpipe.sources._mnist import MnistDataset
from mdpipe.sources._slices import NumpySlicesDataset
from mdpipe.sources._text import CSVDataset, JsonlDataset, TextFileDataset

__all__ = [
    "ArrowDataset",
    "CSVDataset",
    "Cifar10Dataset",
    "Cifar100Dataset",
    "GeneratorDataset",
    "HuggingFaceDataset",
    "ImageFolderDataset",
    "JsonlDataset",
    "MnistDataset",
    "NumpySlicesDataset",
    "ParquetDataset",
    "Shuffle",
    "TextFileDataset",
]
