"""The sources, and the contract for writing a reader of your own. The sources are also in `mdpipe`."""

import typing as _typing

from mdpipe._util import lazy as _lazy

if _typing.TYPE_CHECKING:
    from mdpipe.sources._annotated import CocoDataset as CocoDataset
    from mdpipe.sources._annotated import VOCDataset as VOCDataset
    from mdpipe.sources._arrow import ArrowDataset as ArrowDataset
    from mdpipe.sources._arrow import ParquetDataset as ParquetDataset
    from mdpipe.sources._base import Shuffle as Shuffle
    from mdpipe.sources._check import check_reader as check_reader
    from mdpipe.sources._cifar import Cifar10Dataset as Cifar10Dataset
    from mdpipe.sources._cifar import Cifar100Dataset as Cifar100Dataset
    from mdpipe.sources._contract import IndexedReader as IndexedReader
    from mdpipe.sources._contract import SplitReader as SplitReader
    from mdpipe.sources._contract import Unreadable as Unreadable
    from mdpipe.sources._folder import ImageFolderDataset as ImageFolderDataset
    from mdpipe.sources._from_reader import from_reader as from_reader
    from mdpipe.sources._generator import GeneratorDataset as GeneratorDataset
    from mdpipe.sources._generator import PaddedDataset as PaddedDataset
    from mdpipe.sources._huggingface import HuggingFaceDataset as HuggingFaceDataset
    from mdpipe.sources._mindrecord import MindDataset as MindDataset
    from mdpipe.sources._mnist import MnistDataset as MnistDataset
    from mdpipe.sources._schema import Schema as Schema
    from mdpipe.sources._slices import NumpySlicesDataset as NumpySlicesDataset
    from mdpipe.sources._text import CSVDataset as CSVDataset
    from mdpipe.sources._text import JsonlDataset as JsonlDataset
    from mdpipe.sources._text import TextFileDataset as TextFileDataset
    from mdpipe.sources._tfrecord import TFRecordDataset as TFRecordDataset
    from mdpipe.sources._webdataset import WebDataset as WebDataset
else:
    __getattr__ = _lazy.exports(
        globals(),
        {
            "_annotated": "CocoDataset VOCDataset",
            "_arrow": "ArrowDataset ParquetDataset",
            "_base": "Shuffle",
            "_check": "check_reader",
            "_cifar": "Cifar10Dataset Cifar100Dataset",
            "_contract": "IndexedReader SplitReader Unreadable",
            "_folder": "ImageFolderDataset",
            "_from_reader": "from_reader",
            "_generator": "GeneratorDataset PaddedDataset",
            "_huggingface": "HuggingFaceDataset",
            "_mindrecord": "MindDataset",
            "_mnist": "MnistDataset",
            "_schema": "Schema",
            "_slices": "NumpySlicesDataset",
            "_text": "CSVDataset JsonlDataset TextFileDataset",
            "_tfrecord": "TFRecordDataset",
            "_webdataset": "WebDataset",
        },
    )
