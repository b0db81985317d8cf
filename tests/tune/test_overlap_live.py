"""The tuner on real rows that overlap, and on a real HTTP server that saturates."""

import asyncio
import json
import time

import pytest
from support import numbers
from tune_support import service

import mdpipe as ds

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_config")]
BATCH = 8


def fetch(x):
    time.sleep(0.03)
    return x


async def fetch_async(x):
    await asyncio.sleep(0.03)
    return x


def in_flight(iterator):
    op = iterator.stats().ops[1]
    return op.num_parallel_workers * op.concurrency


def read_until(iterator, condition, step_s=0.0):
    """Checks that the rows go on in order."""
    first, checked, deadline = BATCH * iterator.stats().steps, 0.0, time.monotonic() + 90
    while True:
        assert next(iterator)[0].tolist() == list(range(first, first + BATCH))
        first += BATCH
        time.sleep(step_s)
        if (now := time.monotonic()) > checked + 0.05:
            if condition():
                return
            checked = now
            assert now < deadline, iterator.explain()


def opened(function, **options):
    return numbers(10**6).map(function, **options).batch(BATCH).create_tuple_iterator(output_numpy=True)


@pytest.mark.parametrize("function", [fetch, fetch_async])
def test_auto_adds_rows_in_flight_and_not_processes_and_the_result_is_reused(function, tmp_path):
    ds.config.set_enable_autotune(True, tmp_path / "tuned")
    with opened(function, concurrency="auto") as iterator:
        read_until(iterator, lambda: in_flight(iterator) >= 128)
    chosen = iterator.stats().ops[1]
    assert chosen.num_parallel_workers <= 4
    saved = json.loads((tmp_path / "tuned_0.json").read_text())["tree"]["children"][0]
    assert (saved["concurrency"], saved["tuned_concurrency"]) == ("auto", chosen.concurrency)

    ds.config.set_enable_autotune(False)
    ds.config.load_autotune(tmp_path / "tuned_0.json")
    for given, expected in (("auto", chosen.concurrency), (5, 5)):
        with opened(function, concurrency=given) as again:
            assert again.stats().ops[1].concurrency == expected


def test_a_slow_trainer_gets_rows_in_flight_back():
    with opened(fetch, concurrency="auto") as iterator:
        iterator.resize("MapOp(ID:3)", concurrency=64)
        read_until(iterator, lambda: in_flight(iterator) < 64, step_s=0.01)


@pytest.mark.parametrize(("concurrency", "service_s"), [("auto", 0.08), (None, 0.3)])
def test_it_stops_at_the_knee_of_an_http_server(concurrency, service_s):
    ds.config.set_enable_autotune(True)
    seen = []

    def came_back_to_the_knee():
        seen.append(in_flight(iterator))
        return 64 <= seen[-1] < max(seen)

    with service.serving(64, service_s) as port:
        with opened(service.client(port), concurrency=concurrency) as iterator:
            read_until(iterator, came_back_to_the_knee)
        assert 64 < service.usage(port).most_in_flight <= 128
