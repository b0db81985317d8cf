import re

import numpy as np
from IPython.core.formatters import DisplayFormatter
from profiles import HOSTILE
from support import numbers

import mdpipe as ds
from mdpipe._plan.settings import Settings
from mdpipe._runtime.ray import RayCluster
from mdpipe._runtime.ray.placement import fuse
from mdpipe.dataset import _display
from mdpipe.dataset._graph import make_plan


def shown(value):
    """What a notebook gets for it."""
    return DisplayFormatter().format(value)[0]


def test_a_dataset_shows_its_tree_with_the_names_that_stats_uses():
    left = numbers(8).map([ds.transforms.TypeCast("int32"), np.negative], "x")
    dataset = left.zip(numbers(9).rename("x", "y")).take(6).batch(2)
    assert repr(dataset).splitlines() == [
        "Dataset with columns ['x', 'y']",
        "BatchOp(ID:2)  batch_size=2",
        "└─ TakeOp  count=6",
        "   └─ ZipOp(ID:3)",
        "      ├─ MapOp(ID:5)  TypeCast('int32'), negative, input_columns=['x']",
        "      │  └─ GeneratorOp(ID:6)  column_names='x'",
        "      └─ RenameOp  input_columns=['x'], output_columns=['y']",
        "         └─ GeneratorOp(ID:4)  column_names='x'",
    ]
    ds.config.set_debug_mode(True)
    with dataset.create_tuple_iterator() as iterator:
        names = {op.name for op in iterator.stats().ops}
    assert names == set(re.findall(r"<b>(\w+\(ID:\d+\))</b>", shown(dataset)["text/html"]))


def test_showing_a_dataset_runs_nothing_and_keeps_names_as_text():
    class Source:
        def __iter__(self):
            raise AssertionError("it was read")

        __repr__ = __iter__

    views = shown(ds.GeneratorDataset(Source(), [HOSTILE + "\x1b[2J"]))
    assert "<img" not in views["text/html"] and "&lt;img src=x" in views["text/html"]
    assert "\x1b" not in views["text/plain"] and "GeneratorOp(ID:2)  Source" in views["text/plain"]


def test_stats_is_a_table_and_a_flat_dict(backend):
    with numbers(12).batch(3, num_parallel_workers=1).create_tuple_iterator(num_epochs=1) as iterator:
        list(iterator)
    stats = iterator.stats()
    views = shown(stats)
    assert views["text/plain"] == str(stats) and "steps: 4;" in str(stats)
    assert str(stats).splitlines()[len(stats.ops)].split()[:3] == ["BatchOp(ID:2)", "1", "2"]
    assert "<tr><td>BatchOp(ID:2)</td><td>1</td><td>2</td>" in views["text/html"]

    flat = stats.as_flat_dict()
    assert (flat["mdpipe/steps"], flat["mdpipe/BatchOp_2/rows"], flat["mdpipe/bad_rows"]) == (4, 4, 0)
    assert all(re.fullmatch(r"[\w/]+", key) and type(value) in (int, float) for key, value in flat.items())
    assert not any("pid" in key for key in flat) and stats.as_flat_dict("")["steps"] == 4


def test_a_pools_caption_names_the_remote_ops_that_run_inside_it():
    root = numbers(8).map(np.negative).batch(2)._node.on(RayCluster(""))
    plan, _ = fuse(*make_plan(root, Settings(), 1))
    assert _display.stage_captions(root, plan) == (
        "batch_size=2; runs GeneratorOp(ID:4): column_names='x'; runs MapOp(ID:3): negative",
    )
