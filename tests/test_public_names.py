"""A floor: names may be added, and none of these may vanish."""

import subprocess
import sys
from pathlib import Path

import pytest

import mdpipe as ds

TOP = """
    ArrowDataset BadRow BatchInfo CSVDataset Cifar100Dataset Cifar10Dataset Dataset DistributedSampler
    EpochResult ErrorSamplesMode GeneratorDataset ImageFolderDataset Iterator JsonlDataset MnistDataset
    NumpySlicesDataset OpStats PKSampler ParquetDataset PipelineError Profiler RandomSampler Sampler
    SequentialSampler Shuffle Stats SubsetRandomSampler SubsetSampler TextFileDataset TrainResult
    WeightedRandomSampler config deserialize from_reader mix rng samplers serialize sources train
    CocoDataset MindDataset Schema TFRecordDataset VOCDataset
    transforms vision zip WebDataset
"""
SOURCES = "IndexedReader SplitReader Unreadable check_reader from_reader"
CONFIG = """
    ErrorSamplesMode get_autotune_cadence get_autotune_interval get_autotune_policy get_cpu_budget
    get_debug_mode get_enable_autotune get_enable_shared_mem get_enable_watchdog get_error_samples_mode
    get_max_bad_row_share get_max_row_bytes get_memory_budget get_monitor_sampling_interval
    get_multiprocessing_start_method get_multiprocessing_timeout_interval get_num_parallel_workers
    get_numa_enable get_prefetch_size get_row_timeout get_seed load_autotune set_autotune_cadence
    set_autotune_interval set_autotune_policy set_cpu_budget set_debug_mode set_enable_autotune
    set_enable_shared_mem set_enable_watchdog set_error_samples_mode set_max_bad_row_share
    set_max_row_bytes set_memory_budget set_monitor_sampling_interval set_multiprocessing_start_method
    set_multiprocessing_timeout_interval set_num_parallel_workers set_numa_enable set_prefetch_size
    set_row_timeout set_seed
"""
SCRIPT = Path(__file__).parents[1] / "scripts/make_reference.py"


@pytest.mark.parametrize(
    ("module", "names"),
    [(ds, TOP), (ds.config, CONFIG), (ds.sources, SOURCES)],
    ids=["mdpipe", "config", "sources"],
)
def test_no_public_name_vanishes(module, names):
    assert [name for name in names.split() if name not in module.__all__] == []
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_a_profiler_shows_no_hooks():
    public = {name for name in dir(ds.Profiler("unused")) if not name.startswith("_")}
    assert public == {"report_path", "samples_path", "trace_path"}


def test_the_reference_has_every_name_and_its_check_sees_a_stale_page(tmp_path):
    path = tmp_path / "api.md"
    command = [sys.executable, SCRIPT, "--output", path]
    subprocess.run(command, check=True)
    page = path.read_text(encoding="utf-8")
    names = {*(TOP + CONFIG + SOURCES).split(), *ds.vision.__all__} - set(ds._MODULES)
    assert [name for name in names if f"\n### {name}\n" not in page] == []
    assert "#### Dataset.create_tuple_iterator" in page and "The seed, or None if it is not set." in page
    assert subprocess.run([*command, "--check"]).returncode == 0
    path.write_text(page + "edited", encoding="utf-8")
    assert "out of date" in subprocess.run([*command, "--check"], capture_output=True, text=True).stderr
