"""What `explain` says of a `cache()` and of `offload=True`."""

import random
import time
from dataclasses import replace

import numpy as np
import pytest
from support import numbers
from tune_support import MIB, ROOMY, op, window

import mdpipe as ds
from mdpipe import vision
from mdpipe._tune.tuner import Tuner
from mdpipe._tune.voice import Voice
from mdpipe.dataset import _offload


def slow(x):
    time.sleep(0.04)
    return np.zeros(1024, np.uint8)


HELD = np.random.default_rng(0)
DRAWS = {
    "rng": lambda x: x * ds.rng().random(),
    "epoch": lambda x: x * ds.epoch(),
    "random": lambda x: x * random.random(),
    "numpy": lambda x: x * np.random.rand(),
    "held": lambda x: x * HELD.random(),
    "built-in": ds.transforms.RandomApply([ds.transforms.TypeCast("int8")]),
}


def advice_for(dataset):
    with dataset.batch(4).create_tuple_iterator(num_epochs=1) as iterator:
        assert sum(1 for _ in iterator) == 8
    return [line for line in iterator.explain().splitlines() if "cache()" in line]


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_a_cache_is_advised_after_the_last_op_that_does_not_draw(name):
    (line,) = advice_for(numbers(32, shuffle=True).map(slow).map(np.negative).map(DRAWS[name]))
    assert line.startswith("A cache() after MapOp(ID:4) would hold about 32.0 KiB.")


def test_none_is_advised_for_work_after_a_draw_or_where_there_is_one():
    assert not advice_for(numbers(32).map([DRAWS["random"], slow]))
    assert not advice_for(numbers(32).cache().map(slow))


def explained(only, waited_s=0.9):
    tuner = Tuner("model", "auto", False, Voice())
    for second in range(4):
        tuner.observe(window(only, start_s=second, trainer_wait_s=waited_s), ROOMY)
    return tuner.explain()


BUSY = op("a", busy_s=1.0, cpu_s=1.0, run_delay_s=0.0)


def test_a_cache_beyond_the_budget_needs_a_folder_and_an_unknown_count_gives_a_rows_size():
    costly = replace(BUSY, cacheable=True, result_bytes=BUSY.rows * 1024)
    assert "would hold about 1.0 KiB a row." in explained(costly)
    assert "which needs a folder" in explained(replace(costly, distinct_rows=2**40))
    assert "cache()" not in explained(costly, waited_s=0.0)


def test_offload_is_advised_where_writing_floats_is_much_of_the_work():
    writes = replace(BUSY, offloadable=True, output_bytes=5000 * MIB)
    assert "With offload=True" in explained(writes)
    assert "offload" not in explained(replace(writes, output_bytes=500 * MIB))
    assert "offload" not in explained(replace(writes, offloadable=False))

    def maps(steps, **options):
        return _offload.could_offload(numbers(1).map(steps, **options).batch(1)._node)

    assert len(maps([vision.Resize(8), vision.ToTensor()])) == 1
    assert not maps([vision.ToTensor()], offload=True) and not maps([vision.ToTensor(), abs])
