"""An input pipeline for model training that tunes itself: `import mdpipe as ds`."""

from __future__ import annotations

import typing as _typing

from mdpipe._util import lazy as _lazy

__version__ = "0.1.0"

# Names load on first use: the supervisor imports this package, and must stay small.
_HOMES = {
    "_metrics.stats": "BadRow OpStats Stats",
    "_ops.batching": "BatchInfo",
    "_seeding.draws": "rng",
    "_seeding.epochs": "epoch",
    "_plan.errors": "PipelineError",
    "config": "ErrorSamplesMode",
    "dataset": "Dataset EpochResult Iterator TrainResult deserialize mix serialize train zip",
    "dataset._cache": "DatasetCache",
    "profiler": "Profiler",
    "sources._kinds": "BatchDataset BucketBatchByLengthDataset ConcatDataset FilterDataset "
    "MapDataset MappableDataset ProjectDataset RenameDataset RepeatDataset ShuffleDataset "
    "SkipDataset SourceDataset TakeDataset ZipDataset",
    "samplers": "DistributedSampler PKSampler RandomSampler Sampler SequentialSampler SubsetRandomSampler "
    "SubsetSampler WeightedRandomSampler",
    "sources": "ArrowDataset CSVDataset Cifar10Dataset Cifar100Dataset GeneratorDataset ImageFolderDataset "
    "HuggingFaceDataset JsonlDataset MnistDataset NumpySlicesDataset ParquetDataset Shuffle TextFileDataset "
    "CocoDataset MindDataset Schema TFRecordDataset VOCDataset "
    "WebDataset PaddedDataset from_reader",
}
_MODULES = ("audio", "config", "engine", "samplers", "sources", "transforms", "video", "vision")

if _typing.TYPE_CHECKING:
    from mdpipe import audio as audio
    from mdpipe import config as config
    from mdpipe import engine as engine
    from mdpipe import samplers as samplers
    from mdpipe import sources as sources
    from mdpipe import transforms as transforms
    from mdpipe import video as video
    from mdpipe import vision as vision
    from mdpipe._metrics.stats import BadRow as BadRow
    from mdpipe._metrics.stats import OpStats as OpStats
    from mdpipe._metrics.stats import Stats as Stats
    from mdpipe._ops.batching import BatchInfo as BatchInfo
    from mdpipe._plan.errors import PipelineError as PipelineError
    from mdpipe._seeding.draws import rng as rng
    from mdpipe._seeding.epochs import epoch as epoch
    from mdpipe.config import ErrorSamplesMode as ErrorSamplesMode
    from mdpipe.dataset import *  # noqa: F403
    from mdpipe.dataset._cache import DatasetCache as DatasetCache
    from mdpipe.profiler import Profiler as Profiler
    from mdpipe.samplers import *  # noqa: F403
    from mdpipe.sources import ArrowDataset as ArrowDataset
    from mdpipe.sources import Cifar10Dataset as Cifar10Dataset
    from mdpipe.sources import Cifar100Dataset as Cifar100Dataset
    from mdpipe.sources import CocoDataset as CocoDataset
    from mdpipe.sources import CSVDataset as CSVDataset
    from mdpipe.sources import GeneratorDataset as GeneratorDataset
    from mdpipe.sources import HuggingFaceDataset as HuggingFaceDataset
    from mdpipe.sources import ImageFolderDataset as ImageFolderDataset
    from mdpipe.sources import JsonlDataset as JsonlDataset
    from mdpipe.sources import MindDataset as MindDataset
    from mdpipe.sources import MnistDataset as MnistDataset
    from mdpipe.sources import NumpySlicesDataset as NumpySlicesDataset
    from mdpipe.sources import PaddedDataset as PaddedDataset
    from mdpipe.sources import ParquetDataset as ParquetDataset
    from mdpipe.sources import Schema as Schema
    from mdpipe.sources import Shuffle as Shuffle
    from mdpipe.sources import TextFileDataset as TextFileDataset
    from mdpipe.sources import TFRecordDataset as TFRecordDataset
    from mdpipe.sources import VOCDataset as VOCDataset
    from mdpipe.sources import WebDataset as WebDataset
    from mdpipe.sources import from_reader as from_reader
    from mdpipe.sources._kinds import *  # noqa: F403
else:
    __getattr__ = _lazy.exports(globals(), _HOMES, _MODULES)
