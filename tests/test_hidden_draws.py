"""Wherever a generator is held, and however a function uses it, its draws follow the row or it is named."""

import collections
import dataclasses
import random
from random import getstate

import numpy as np
import pytest
from support import debug_mode, first_column, numbers, run_script

import mdpipe as ds
from mdpipe._seeding.seeder import Seeder


def three_workers_agree_with_debug_mode(make, rows=200):
    ds.config.set_seed(4)
    ds.config.set_num_parallel_workers(3)
    with debug_mode():
        expected = first_column(make())
    assert first_column(make()) == expected
    assert len(np.unique(expected)) == np.size(expected) >= rows


def on_function():
    def draw():
        return draw.rng.random()

    draw.rng = np.random.default_rng()
    return draw


def behind_property():
    rng = np.random.RandomState()
    holder = type("Holder", (), {"value": property(lambda self: rng.random())})()
    return lambda: holder.value


def within(wrap, unwrap):
    container = wrap(random.Random())
    return lambda: unwrap(container).random()


def bit_generator():
    bits = np.random.Philox()
    return lambda: np.random.Generator(bits).random()


def legacy_over_pcg():
    rng = np.random.RandomState(np.random.PCG64())
    return lambda: rng.normal()


@dataclasses.dataclass
class Record:
    boxes: list
    rng: object = None


Pair = collections.namedtuple("Pair", "rng other")
HIDING_PLACES = [
    on_function,
    behind_property,
    bit_generator,
    legacy_over_pcg,
    lambda: within(lambda rng: Pair(rng, 0), lambda pair: pair.rng),
    lambda: within(lambda rng: collections.deque([rng]), lambda queue: queue[0]),
    lambda: within(lambda rng: np.array([rng], object), lambda array: array[0]),
    lambda: within(lambda rng: [Record([n]) for n in range(3000)] + [Record([], rng)], lambda r: r[-1].rng),
]


def test_generators_are_seeded_wherever_they_are_held():
    def make():
        draws = [place() for place in HIDING_PLACES]
        return numbers(200).map(lambda x: [draw() for draw in draws])

    three_workers_agree_with_debug_mode(make)


class Annotated:
    def __init__(self):
        self.records = [[{"id": 150 * a + b, "box": [a, b]} for b in range(150)] for a in range(150)]
        self.transform = {"train": [[[{"noise": [np.random.default_rng()]}]]]}

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.transform["train"][0][0][0]["noise"][0].random()


def test_a_large_dataset_does_not_hide_its_generator():
    three_workers_agree_with_debug_mode(lambda: ds.GeneratorDataset(Annotated(), "x"))


def test_an_installed_package_draws_as_its_source_tree_does(tmp_path, monkeypatch):
    source = """
import numpy as np
RNG = np.random.default_rng(0)
class Noise:
    rng = np.random.RandomState(0)
    def __call__(self, x):
        return [RNG.random(), self.rng.random()]
"""
    draws = []
    for folder, name in (("tree", "noise_from_tree"), ("site-packages", "noise_installed")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        dataset = numbers(200).map(__import__(name).Noise())
        ds.config.set_seed(4)
        draws.append(first_column(dataset))
    assert draws[0] == draws[1]
    assert len(np.unique(draws[1])) == 400


def opencv_draw():
    import cv2

    return cv2.randu(np.zeros(1), 0, 1).item()


def restored_python():
    state = getstate()
    value = random.random()
    random.setstate(state)
    return value


def restored_torch():
    import torch

    with torch.random.fork_rng(devices=[]):
        return torch.rand(1, dtype=torch.float64).item()


def torch_seed():
    import torch

    return np.int64(torch.initial_seed()) / 2**63


def reseeds_then_draws():
    value = np.random.rand()
    np.random.seed(0)
    return value


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [
        restored_python,
        lambda: np.random.get_state()[1][0] / 2**32,
        reseeds_then_draws,
        opencv_draw,
        restored_torch,
        torch_seed,
    ],
)
def test_a_function_that_first_draws_late_is_seeded(draw):
    """In a worker, the last three also import their library in the middle of a row."""
    if draw in (restored_torch, torch_seed):
        pytest.importorskip("torch")

    def late(x):
        return draw() if x > 2000 and x % 100 == 7 else 0.0

    ds.config.set_seed(4)
    # A stateful map is seeded for every row.
    both = numbers(4000).map(late), numbers(4000).map(late, stateful=True)
    (got,), (expected,) = (first_column(each.batch(4000)) for each in both)
    assert got == expected
    assert len(set(expected)) == 21


def test_a_draw_that_decides_whether_a_row_fails_is_seeded():
    def sometimes_fails(x):
        if x > 2000 and x % 100 == 7 and random.random() < 0.5:
            raise ValueError("unlucky")
        return x

    ds.config.set_seed(4)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode.SKIP)
    expected = first_column(numbers(4000).map(sometimes_fails, stateful=True).batch(4000))
    assert first_column(numbers(4000).map(sometimes_fails).batch(4000)) == expected
    assert 3980 < len(expected[0]) < 4000


def test_rows_go_unseeded_only_until_a_draw_is_seen():
    seeder = Seeder([lambda x: x])
    state = random.getstate(), np.random.get_state()
    for _ in range(8):
        assert seeder.rows_to_watch(1000) == 1
        assert not seeder.drew(seeder.watch(1))
    assert seeder.rows_to_watch(1000) == 1000
    watch = seeder.watch(1)
    np.random.standard_normal()
    assert seeder.drew(watch)
    assert seeder.rows_to_watch(1000) == 0
    random.setstate(state[0])
    np.random.set_state(state[1])


def test_a_generator_from_worker_init_is_seeded():
    class Noise:
        def start(self, worker):
            self.rng = np.random.default_rng(0)

        def __call__(self, x):
            return self.rng.random()

    def make():
        noise = Noise()
        return numbers(200).map(noise, worker_init=noise.start)

    three_workers_agree_with_debug_mode(make)


def test_a_generator_that_cannot_be_seeded_is_named_once(tmp_path):
    (tmp_path / "late.py").write_text("import random\nRNG = random.Random(0)\n")
    source = """
        import tempfile
        import numpy as np
        import mdpipe as ds

        class Lazy:
            @property
            def rng(self):
                return vars(self).setdefault("_rng", np.random.default_rng(0))

            def __call__(self, x):
                import late
                return self.rng.random() + late.RNG.random()

        class Innocent:
            def __call__(self, x):
                self.rng = np.random.default_rng(int(x * 1e6))
                tempfile.mktemp()
                return self.rng.random() + ds.rng().random()

        ds.config.set_num_parallel_workers(3)
        rows = ds.NumpySlicesDataset(np.arange(3000), "x").map(Lazy()).map(Innocent())
        print(len(list(rows)))
    """
    status, out, err = run_script(tmp_path, source)
    assert (status, out) == (0, "3000\n"), err
    assert err.count("is not seeded for each row") == 2, err
    assert "a numpy.Generator at __main__.Lazy._rng " in err
    assert "a random.Random at late.RNG " in err


def test_too_many_generators_to_seed_draw_a_warning(caplog):
    generators = [random.Random(n) for n in range(300)]
    with debug_mode():
        first_column(numbers(3).map(lambda x: generators[x].random()))
    assert "holds 300 random generators, and only the first 64 are seeded" in caplog.text


def test_debug_mode_leaves_the_trainers_generators_as_they_were():
    mine, sources = np.random.default_rng(1), random.Random(2)
    dataset = ds.GeneratorDataset(lambda: (sources.random() for _ in range(5)), "x")
    with debug_mode():
        first_column(dataset.map(lambda x: mine.random()))
    assert (mine.random(), sources.random()) == (np.random.default_rng(1).random(), random.Random(2).random())


class Shards:
    """datasets#5696: every rank shuffles alike, and takes its stride."""

    def __init__(self, rank):
        self.rank, self.rng = rank, random.Random(1234)

    def __iter__(self):
        order = list(range(40))
        self.rng.shuffle(order)
        yield from order[self.rank :: 4]


def test_a_sequential_source_keeps_its_own_generator():
    ds.config.set_debug_mode(True)
    ranks = [first_column(ds.GeneratorDataset(Shards(rank), "x"), epochs=2) for rank in range(4)]
    own = Shards(0)
    assert ranks[0] == [*own, *own]
    for epoch in (slice(10), slice(10, 20)):
        assert sorted(x for rank in ranks for x in rank[epoch]) == list(range(40))


def test_a_sources_own_generator_resumes_in_a_later_epoch(backend):
    dataset, own = ds.GeneratorDataset(Shards(0), "x"), Shards(0)
    expected = [*own, *own, *own]
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        got = [int(x) for (x,) in iterator] + [int(next(iterator)[0]) for _ in range(4)]
        state = iterator.state_dict()
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(state)
        assert got + [int(x) for _ in range(2) for (x,) in iterator] == expected


def test_a_short_shard_wraps_within_its_epoch():
    ds.config.set_debug_mode(True)
    own, dataset = Shards(0), ds.GeneratorDataset(Shards(0), "x", num_shards=3, shard_id=1)
    epochs = [list(own), list(own)]
    assert first_column(dataset, epochs=2) == [x for rows in epochs for x in [*rows[1::3], rows[0]]]
    dataset = ds.GeneratorDataset(Shards(0), "x", num_shards=3, shard_id=2)
    assert first_column(dataset, epochs=2) == [x for rows in epochs for x in [*rows[2::3], rows[1]]]


def test_resuming_between_epochs_says_that_a_sources_generator_is_behind(caplog):
    dataset = ds.GeneratorDataset(Shards(0), "x")
    ds.config.set_debug_mode(True)
    with dataset.create_tuple_iterator() as iterator:
        list(iterator)
        state = iterator.state_dict()
    with dataset.create_tuple_iterator() as iterator:
        iterator.load_state_dict(state)
        next(iterator)
    assert "is as it was before the first" in caplog.text
