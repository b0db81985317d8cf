"""An input pipeline for model training that tunes itself: `import mdpipe as ds`."""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

# Names load on first use: the supervisor imports this package, and must stay small.
_HOMES = {
    "_metrics.stats": "BadRow OpStats Stats",
    "_ops.batching": "BatchInfo",
    "_ops.draws": "rng",
    "_plan.errors": "PipelineError",
    "config": "ErrorSamplesMode",
    "dataset": "Dataset EpochResult Iterator TrainResult deserialize mix serialize train zip",
    "profiler": "Profiler",
    "samplers": "DistributedSampler PKSampler RandomSampler Sampler SequentialSampler SubsetRandomSampler "
    "SubsetSampler WeightedRandomSampler",
    "sources": "ArrowDataset CSVDataset Cifar10Dataset Cifar100Dataset GeneratorDataset ImageFolderDataset "
    "HuggingFaceDataset JsonlDataset MnistDataset NumpySlicesDataset ParquetDataset Shuffle TextFileDataset",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
_MODULES = ("config", "samplers", "transforms", "vision")

__all__ = sorted([*_HOME_OF, *_MODULES])

if _typing.TYPE_CHECKING:
    from mdpipe import config as config
    from mdpipe import samplers as samplers
    from mdpipe import transforms as transforms
    from mdpipe import vision as vision
    from mdpipe._metrics.stats import BadRow as BadRow
    from mdpipe._metrics.stats import OpStats as OpStats
    from mdpipe._metrics.stats import Stats as Stats
    from mdpipe._ops.batching import BatchInfo as BatchInfo
    from mdpipe._ops.draws import rng as rng
    from mdpipe._plan.errors import PipelineError as PipelineError
    from mdpipe.config import ErrorSamplesMode as ErrorSamplesMode
    from mdpipe.dataset import *  # noqa: F403
    from mdpipe.profiler import Profiler as Profiler
    from mdpipe.samplers import *  # noqa: F403
    from mdpipe.sources import *  # noqa: F403
else:

    def __getattr__(name):
        if name in _MODULES:
            return _importlib.import_module(f"mdpipe.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'mdpipe' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"mdpipe.{_HOME_OF[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__
