"""What `explain` says of functions, of rows in flight, and of an op that could overlap its rows."""

import asyncio
import html
import re
import time
from dataclasses import replace

import numpy as np
import pytest
from support import numbers
from tune_support import MIB, ROOMY, op, window

import mdpipe as ds
from mdpipe._ops import timing
from mdpipe._tune.tuner import Tuner
from mdpipe._tune.voice import Voice


def short(value):
    time.sleep(0.001)
    return value


def long(value):
    time.sleep(0.03)
    return value


async def awaits(value):
    await asyncio.sleep(0.03)
    return value


def shares(text):
    (line,) = re.findall(r"Time in MapOp\(ID:2\), by function: (.*?%)\.", text)
    return {name: int(share) for name, share in re.findall(r"(\S+) (\d+)%", line)}


CAST = [ds.transforms.TypeCast("int64"), ds.transforms.TypeCast("int32")]


@pytest.mark.parametrize(
    ("functions", "options", "names"),
    [
        ([short, *CAST, long], {}, ["short", "TypeCast+TypeCast", "long"]),
        ([short, awaits], {"concurrency": 4}, ["short", "awaits"]),
        pytest.param([short, long], {"concurrency": 4}, ["short", "long"], marks=pytest.mark.slow),
        pytest.param(
            [short, long], {"batched": True, "group_size": 1}, ["short", "long"], marks=pytest.mark.slow
        ),
    ],
)
def test_explain_and_the_report_give_each_functions_share(tmp_path, functions, options, names):
    dataset = numbers(32).map(functions, num_parallel_workers=2, **options)
    with ds.Profiler(tmp_path) as profiler, dataset.create_tuple_iterator(num_epochs=1) as iterator:
        assert [int(row[0]) for row in iterator] == list(range(32))
    found = shares(iterator.explain())
    assert list(found) == names and max(found, key=found.get) == names[-1]
    assert sum(found.values()) == pytest.approx(100, abs=2)
    with open(profiler.report_path, encoding="utf-8") as page:
        assert shares(html.unescape(page.read())) == pytest.approx(found, abs=1)


def test_functions_of_one_name_are_told_apart_and_built_ins_alone_are_not_timed():
    def names(functions):
        return numbers(1).map(functions)._node.op.function_names()

    assert names([lambda x: x, np.negative, lambda x: x]) == ("<lambda> #1", "negative", "<lambda> #3")
    assert names(CAST) == ()


@pytest.mark.parametrize(("parts", "row_s", "timed"), [(1, 1.0, 0), (2, 1e-7, 2), (2, 1e-3, 64)])
def test_cheap_functions_are_seldom_timed_and_a_single_one_never(parts, row_s, timed):
    class Task:
        function_s, units = (), 100

    timer, count = timing.PartTimer(parts), 0
    for task in (Task() for _ in range(64)):
        with timer.sampling(task):
            if task.function_s:
                task.function_s[0] += row_s * task.units
                count += 1
            else:
                assert timing.timed(task, [short]) == [short]
    assert count == timed


WAITS = op("a", workers=40, busy_s=40.0, cpu_s=1.0, run_delay_s=0.0, worker_bytes=10 * MIB, functions=("f",))


def explained(only, **voice):
    tuner = Tuner("model", "auto", False, Voice(**voice))
    for second in range(4):
        tuner.observe(window(only, start_s=second), ROOMY)
    return tuner.explain()


def test_an_op_that_waits_is_told_of_concurrency_and_the_memory_that_it_would_save():
    advice = 'give concurrency="auto": 2 workers could then do the work of these 40, saving about 380.0 MiB.'
    assert advice in explained(WAITS)
    assert advice in explained(replace(WAITS, functions=()), loader=True)
    assert "saving about 10.0 MiB for each" in explained(replace(WAITS, workers=1, busy_s=1.0, cpu_s=0.02))


@pytest.mark.parametrize(
    "change", [{"functions": ()}, {"sequential": True}, {"may_overlap": True}, {"cpu_s": 39.0}], ids=str
)
def test_concurrency_is_not_advised_where_it_is_absent_given_or_useless(change):
    assert 'concurrency="auto"' not in explained(replace(WAITS, **change))


def test_stats_the_log_and_explain_show_concurrency_and_retries(caplog):
    failed = set()

    def fails_once(value):
        if int(value) % 8 == 0 and int(value) not in failed:
            failed.add(int(value))
            raise ConnectionError
        return value

    caplog.set_level("INFO", "mdpipe")
    ds.config.set_enable_autotune(True)
    dataset = numbers(32).map(fails_once, num_parallel_workers=1, pinned=True, concurrency=3, retries=2)
    with dataset.create_tuple_iterator(num_epochs=1) as iterator:
        assert len(list(iterator)) == 32
    stats = iterator.stats()
    headings, _, row, _ = (line.split() for line in str(stats).splitlines())
    assert (headings[-2:], row[-2:]) == (["concurrency", "retries"], ["3", "4"])
    flat = stats.as_flat_dict()
    assert (flat["mdpipe/MapOp_2/concurrency"], flat["mdpipe/MapOp_2/retries"]) == (3, 4)
    assert "with concurrency=3 in each worker" in iterator.explain()
    assert re.search(r"MapOp\(ID:2\) num_parallel_workers: 1 prefetch_size: \d+ concurrency: 3", caplog.text)
    for text in (iterator.explain(), caplog.text):
        assert "Retries in MapOp(ID:2): 4, for 32 calls." in text


@pytest.mark.parametrize("indexed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_only_a_source_with_random_access_is_told_of_concurrency(indexed):
    class Rows:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return long(index)

    source = Rows() if indexed else lambda: map(long, range(16))
    with ds.GeneratorDataset(source, "x").create_tuple_iterator(num_epochs=1) as iterator:
        assert len(list(iterator)) == 16
    assert ('concurrency="auto"' in iterator.explain()) == indexed
