"""Rows that overlap, on threads or an event loop, and calls that are retried: the stream is the plain one."""

import asyncio
import contextlib
import http.client
import http.server
import os
import random
import re
import signal
import threading
import time

import numpy as np
import pytest
from support import alive, debug_mode, digest, first_column, numbers, rows_of, wait_until

import mdpipe as ds

slow = pytest.mark.slow


def plain(x):
    return x * 1000 + ds.rng().integers(1000)


def waits(x):
    time.sleep(int(x) % 3 / 1000)
    return plain(x)


async def awaits(x):
    first = ds.rng().integers(1000)
    await asyncio.sleep(int(x) % 3 / 1000)
    return x * 1000 + first


class Rows:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return waits(index)


class AsyncRows(Rows):
    async def __getitem__(self, index):
        return await awaits(index)


@pytest.fixture(autouse=True)
def seeded(fresh_config):
    ds.config.set_seed(3)


def reference(dataset):
    with debug_mode():
        return digest(rows_of(dataset))


def warnings(caplog):
    return [
        each.getMessage() for each in caplog.records if each.name == "mdpipe" and each.levelname == "WARNING"
    ]


@pytest.mark.parametrize("function", [waits, pytest.param(awaits, marks=slow)])
def test_every_form_gives_one_stream_through_kills_resizes_and_resume(function):
    expected = reference(numbers(700, shuffle=True).map(plain).batch(10))
    dataset = numbers(700, shuffle=True).map(function, concurrency=8).batch(10)
    assert reference(dataset.take(5)) == reference(numbers(700, shuffle=True).map(plain).batch(10).take(5))
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        rows = []
        for concurrency in (40, 1, 17):
            rows += [next(iterator) for _ in range(20)]
            op = iterator.stats().ops[1]
            victim = wait_until(lambda: next(filter(alive, iterator.stats().ops[1].pids), None))
            os.kill(victim, signal.SIGKILL)
            iterator.resize(op.name, concurrency % 3 + 1, concurrency=concurrency)
            assert iterator.stats().ops[1].concurrency == concurrency
        state = iterator.state_dict()
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(state)
        assert digest([*rows, *iterator]) == expected


@pytest.mark.parametrize("source", [Rows(), AsyncRows()], ids=["threads", "async"])
def test_a_source_overlaps_its_rows(source):
    expected = reference(ds.GeneratorDataset(Rows(), "x"))
    assert digest(rows_of(ds.GeneratorDataset(source, "x", concurrency=16))) == expected


def test_as_many_rows_are_in_flight_as_asked_and_no_more():
    def meets(x):
        meets.inside.append(x)
        most = len(meets.inside)
        meets.barrier.wait(60)  # it would break unless 12 are here at once
        meets.inside.pop()
        return most

    def set_up(_):
        meets.barrier, meets.inside = threading.Barrier(12), []

    ds.config._set(chunk_units=48)
    assert max(first_column(numbers(96).map(meets, concurrency=12, worker_init=set_up))) == 12


def test_an_async_worker_init_and_its_rows_share_one_loop(backend):
    async def set_up(_):
        on_its_loop.loop = asyncio.get_running_loop()

    async def on_its_loop(x):
        return asyncio.get_running_loop() is on_its_loop.loop

    assert all(first_column(numbers(40).map(on_its_loop, worker_init=set_up)))


def test_debug_mode_runs_coroutines_inside_a_running_loop():
    async def notebook():
        return reference(numbers(5).map(awaits))

    assert asyncio.run(notebook()) == reference(numbers(5).map(plain))


def test_lists_of_functions_groups_and_reused_buffers():
    def fills_its_buffer(x, buffers={}):  # noqa: B006
        buffer = buffers.setdefault(threading.get_ident(), np.zeros(2))
        buffer[:] = x
        return buffer

    async def doubles(values):
        await asyncio.sleep(0)
        return [2 * value + ds.rng().integers(9) for value in values]

    def build(**options):
        functions = [ds.transforms.TypeCast(np.int32), awaits, abs, ds.transforms.TypeCast(np.int64)]
        data = numbers(300).map(functions, **options).map(fills_its_buffer, **options)
        return data.map(doubles, batched=True, group_size=7, **options)

    assert digest(rows_of(build(concurrency=8))) == reference(build(concurrency=1))


@pytest.mark.parametrize("mode", ["SKIP", "REPLACE"])
def test_bad_rows_are_the_same_and_waste_no_call(mode, tmp_path):
    def fails(x):
        with open(tmp_path / "calls", "a") as log:
            log.write(f"{x}\n")
        return plain(x) // (int(x) % 13 != 5 or int("bad"))

    ds.config.set_error_samples_mode(ds.ErrorSamplesMode[mode])
    expected = reference(numbers(400).map(fails).batch(8))
    (tmp_path / "calls").unlink()
    with (
        numbers(400)
        .map(fails, concurrency=32)
        .batch(8)
        .create_tuple_iterator(num_epochs=1, output_numpy=True) as it
    ):
        assert digest(list(it)) == expected
    assert sorted(bad.index for bad in it.stats().bad_rows) == list(range(5, 400, 13))
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(400))


def test_an_error_comes_after_the_rows_before_it():
    async def fails(x):
        await asyncio.sleep(0.001 * (x < 21))
        return 1 // (int(x) not in (21, 23))

    seen = []
    with pytest.raises(ds.PipelineError, match=r"row 21 .*ZeroDivisionError"):
        seen.extend(numbers(50).map(fails, concurrency=16))
    assert len(seen) == 21


@pytest.mark.parametrize("draw", ["random", *(pytest.param(each, marks=slow) for each in ("numpy", "held"))])
def test_shared_generators_are_noticed_and_change_no_byte(draw, caplog):
    held = np.random.default_rng(0)
    generator = {"random": lambda: random.random(), "numpy": lambda: np.random.rand(), "held": held.random}[
        draw
    ]

    def draws_late(x):
        time.sleep(0.0002)
        return generator() if x > 100 else 0.0

    assert digest(rows_of(numbers(400).map(draws_late, concurrency=8))) == reference(
        numbers(400).map(draws_late)
    )
    (warning,) = warnings(caplog)
    assert "mdpipe.rng() would let them overlap" in warning


def sticks(x):
    time.sleep(1000 * (x == 17))
    return x


async def sticks_async(x):
    await asyncio.sleep(1000 * (x == 17))
    return x


async def blocks_the_loop(x):
    await asyncio.sleep(0.01)
    return sticks(x)


@slow
@pytest.mark.parametrize("function", [sticks, sticks_async, blocks_the_loop])
def test_a_timeout_costs_the_stuck_row_alone(function):
    ds.config.set_row_timeout(2)
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    with numbers(60).map(function, concurrency=8).create_tuple_iterator(num_epochs=1) as iterator:
        assert [int(x) for (x,) in iterator] == [x for x in range(60) if x != 17]
    (bad,) = iterator.stats().bad_rows
    assert bad.index == 17 and "TimeoutError" in bad.cause


@slow
@pytest.mark.parametrize("function", [sticks, sticks_async])
def test_a_stall_warning_names_the_row_and_shows_its_stack(function, caplog):
    ds.config.set_multiprocessing_timeout_interval(1)
    ds.config.set_row_timeout(3)
    with pytest.raises(ds.PipelineError, match=r"row 17 .*TimeoutError"):
        rows_of(numbers(60).map(function, concurrency=8))
    assert re.search(
        rf"has been on row 17 for \d s, in pid \d+:.* in {function.__name__}", "".join(warnings(caplog)), re.S
    )


@slow
def test_a_row_that_kills_its_worker_is_found_among_those_in_flight():
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    dataset = numbers(60).map(lambda x: os._exit(1) if x == 17 else time.sleep(0.002) or x, concurrency=8)
    assert first_column(dataset) == [x for x in range(60) if x != 17]


def flaky(folder, draw):
    """Every seventh row changes its input and draws, and then fails, twice."""

    def function(x):
        x += 1
        result = x * 1000 + draw()
        for attempt in range(2 * (int(x[0]) % 7 == 0)):
            if folder and not (marker := folder / f"{x[0]}-{attempt}").exists():
                marker.touch()
                raise ConnectionError
        return result

    return function


@pytest.mark.parametrize(
    ("draw", "concurrency", "is_async"),
    [("rng", 16, False), ("rng", 16, True), ("global", None, False), ("global", 1, True)],
)
def test_a_retried_row_has_the_same_input_and_draws(draw, concurrency, is_async, tmp_path):
    draw = (lambda: ds.rng().integers(1000)) if draw == "rng" else (lambda: np.random.randint(1000))
    source, function = ds.NumpySlicesDataset(np.arange(28)[:, None], "x"), flaky(tmp_path, draw)

    async def coroutine(x):
        return function(x)

    dataset = source.map(coroutine if is_async else function, concurrency=concurrency, retries=2)
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        assert digest(list(iterator)) == reference(source.map(flaky(None, draw)))
    assert iterator.stats().ops[1].retries == 8


def test_an_error_that_outlasts_its_retries_is_raised(tmp_path):
    dataset = ds.NumpySlicesDataset(np.arange(9)[:, None], "x", shuffle=False).map(
        flaky(tmp_path, int), retries=1
    )
    with debug_mode(), pytest.raises(ds.PipelineError, match=r"row 6 .*ConnectionError"):
        rows_of(dataset)


def test_what_cannot_overlap_is_refused_by_name():
    async def stream():
        yield 1

    for make, error, text in [
        (lambda: numbers(3).map(abs, concurrency=0), ValueError, "concurrency"),
        (lambda: numbers(3).map(abs, concurrency="many"), ValueError, 'a number or "auto"'),
        (lambda: numbers(3).map(abs, retries=-1), ValueError, "retries"),
        (lambda: numbers(3).map(abs, stateful=True, concurrency=2), ValueError, "stateful"),
        (lambda: ds.GeneratorDataset(lambda: iter([1]), "x", concurrency=2), ValueError, "__getitem__"),
        (lambda: ds.GeneratorDataset(stream, "x"), ValueError, "fetch them in a map"),
        (lambda: numbers(3).filter(awaits), TypeError, "async def"),
        (lambda: numbers(3).batch(2, per_batch_map=awaits), TypeError, "async def"),
    ]:
        with pytest.raises(error, match=text):
            make()
    with debug_mode():
        iterator = numbers(3).map(abs).create_tuple_iterator()
    with iterator, pytest.raises(ValueError, match="was not given concurrency="):
        iterator.resize("MapOp(ID:2)", concurrency=4)
    with debug_mode(), pytest.raises(ds.PipelineError, match="make it an async def"):
        rows_of(numbers(3).map(lambda x: awaits(x)))


class Unreliable(http.server.BaseHTTPRequestHandler):
    """One request in twenty fails, by status or with a body that is cut short."""

    chance = random.Random(0)

    def do_GET(self):
        body, luck = self.path.encode() * 50, self.chance.random()
        self.send_response(503 if luck < 0.025 else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[: 10 if luck < 0.05 else None])

    def log_message(self, *_):
        pass


@slow
def test_a_server_that_fails_one_request_in_twenty_changes_no_byte():
    server = type("Server", (http.server.ThreadingHTTPServer,), {"request_queue_size": 512})
    with server(("127.0.0.1", 0), Unreliable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port

        def fetch(x):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.request("GET", f"/{plain(x)}")
                if (response := connection.getresponse()).status != 200:
                    raise ConnectionError(response.status)
                return response.read()

        dataset = numbers(1000, shuffle=True).map(fetch, concurrency="auto", retries=8)
        with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
            fetched = digest(list(iterator))
        server.shutdown()
    assert fetched == reference(numbers(1000, shuffle=True).map(lambda x: f"/{plain(x)}".encode() * 50))
    assert iterator.stats().ops[1].retries > 20
