"""What MindSpore's scripts do, beyond the recorded answers."""

import gc
import os
import random
import signal
import weakref

import numpy as np
import pytest
from fixture_files import write_mnist
from support import debug_mode, first_column, numbers, rows_of

import mdpipe as ds
from mdpipe import transforms


@pytest.fixture
def inline():
    ds.config.set_debug_mode(True)


@pytest.fixture
def mnist(tmp_path, inline):
    write_mnist(tmp_path, 12)
    return lambda: ds.MnistDataset(tmp_path, "train")


def test_a_generator_object_gives_its_rows_after_being_counted_and_in_every_epoch(backend):
    dataset = ds.GeneratorDataset((n for n in range(5)), "x")
    with debug_mode():
        assert first_column(dataset.take(2)) == [0, 1]
        assert dataset.get_dataset_size() == 5
    assert first_column(dataset, 2) == [0, 1, 2, 3, 4] * 2


def test_a_generator_object_keeps_its_draws_when_a_later_epochs_worker_dies():
    ds.config.set_seed(3)
    ds.config._set(chunk_units=2)
    dataset = ds.GeneratorDataset((random.random() for _ in range(60)), "x")
    with dataset.create_tuple_iterator(output_numpy=True) as rows:
        first, second = list(rows), [next(rows) for _ in range(5)]
        os.kill(rows.stats().ops[0].pids[0], signal.SIGKILL)
        assert second + list(rows) == first


def test_a_generator_object_that_raised_does_not_pass_for_a_short_one(inline):
    dataset = ds.GeneratorDataset((1 // n for n in (1, 0, 1)), "x")
    for _ in range(2):
        with pytest.raises(ds.PipelineError, match="ZeroDivisionError"):
            first_column(dataset)


def test_a_sampler_that_yields_its_length_still_runs_to_its_end(inline):
    class Counting:
        epoch = 0

        def __len__(self):
            return 2

        def __iter__(self):
            yield from (self.epoch, 9)
            self.epoch += 1

    assert first_column(numbers(10, shuffle=None, sampler=Counting()), 2) == [0, 9, 1, 9]


@pytest.mark.parametrize("shuffle", [False, True])
def test_use_sampler_shards_a_part_of_a_random_split(shuffle, inline):
    def part():
        return numbers(20, shuffle=True).map(lambda x: x + 100).split([12, 8])[0]

    shards = [part() for _ in range(3)]
    for number, shard in enumerate(shards):
        assert len(shard) == 12
        shard.use_sampler(ds.SequentialSampler(0, 1))  # the next one replaces it
        shard.use_sampler(ds.DistributedSampler(3, number, shuffle))
    assert list(map(len, shards)) == [4, 4, 4]
    assert sorted(x for shard in shards for x in first_column(shard)) == sorted(first_column(part()))


def test_use_sampler_says_what_it_cannot_do():
    with pytest.raises(TypeError, match=r"rows of BatchOp.*shard\(\)"):
        numbers(4).batch(2).use_sampler(ds.SequentialSampler())
    with pytest.raises(TypeError, match="not built in"):
        numbers(4).split([2, 2])[0].use_sampler([0])
    with pytest.raises(ValueError, match="length of FilterOp"):
        (numbers(4).filter(bool) + numbers(2)).use_sampler(ds.DistributedSampler(2, 0, False))


def test_sampled_parts_and_the_array_transforms_can_be_serialised(mnist):
    part, joined = mnist().split([8, 4])[0], mnist() + mnist()
    part.use_sampler(ds.DistributedSampler(2, 1, False))
    joined.use_sampler(ds.DistributedSampler(5, 3, False))
    steps = [
        transforms.OneHot(10),
        transforms.Concatenate(prepend=np.array([5], np.uint32)),
        transforms.Slice(slice(None, None, -2)),
        transforms.Slice(...),
        transforms.Mask(transforms.Relational.GT, 0, np.int8),
    ]
    dataset = (part + joined).map(steps, "label", column_order=["label"])
    expected = first_column(dataset)
    assert np.shape(expected) == (9, 6)
    assert first_column(ds.deserialize(ds.serialize(dataset))) == expected


def test_an_index_gives_that_row_of_the_first_epoch(mnist):
    ds.config.set_seed(4)
    source = mnist()
    for index, (image, label) in enumerate(rows_of(source)):
        assert (source[index][0] == image).all() and source[index - 12][1] == label
    with pytest.raises(IndexError):
        source[12]
    with pytest.raises(TypeError, match="is a stream"):
        ds.GeneratorDataset(lambda: iter([1]), "x")[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(12, shuffle=True).map(lambda x: x + ds.rng().random()).batch(2),
        lambda: numbers(12, shuffle=True).skip(1).take(9).project("x"),
        lambda: numbers(12, shuffle=None, sampler=iter_twice()).batch(2),
        lambda: numbers(12).filter(lambda x: x % 3).shuffle(4),
        lambda: (numbers(3, shuffle=True) + numbers(2)).repeat(2).batch(3),
        lambda: ds.GeneratorDataset(lambda: (ds.rng().random() for _ in range(5)), "x"),
    ],
)
def test_set_init_step_goes_on_with_the_same_stream(make, inline):
    ds.config.set_seed(1)
    whole, size = first_column(make(), 3), make().get_dataset_size()
    for step in (1, size - 1, size, size + 2):
        dataset = make()
        dataset.set_init_step(step)
        with dataset.create_tuple_iterator(num_epochs=3, output_numpy=True) as rows:
            assert [x.tolist() for _ in range(step // size, 3) for (x,) in rows] == whole[step:]
        assert [x.tolist() for _ in range(step // size, 3) for (x,) in dataset] == whole[step:]
    with pytest.raises(ValueError, match="past the end"):
        dataset.create_tuple_iterator(num_epochs=1)


def iter_twice():
    return type("Twice", (), {"__iter__": lambda self: iter([3, 1, 4, 1, 5, 9, 2, 6])})()


def test_set_init_step_reads_no_earlier_row_of_an_indexed_source(inline):
    seen = []
    dataset = numbers(1000).map(lambda x: seen.append(int(x)) or x).batch(10)
    dataset.set_init_step(199)
    assert next(dataset.create_tuple_iterator())[0].tolist() == list(range(990, 1000))
    assert min(seen) == 990


def test_mindspores_settings_are_accepted():
    ds.config.set_prefetch_size(512)
    ds.config.set_autotune_interval(0)
    ds.config.set_enable_autotune(False, "")
    assert (ds.config.get_prefetch_size(), ds.config.get_autotune_interval()) == (512, 0)
    ds.config.set_enable_autotune(True)
    with numbers(3).create_tuple_iterator() as rows:
        assert rows.stats().ops[0].prefetch_size <= 128
        assert len(list(rows)) == 3


@pytest.mark.parametrize(
    "use", [numbers(2).map, lambda each: numbers(2).map([each]), lambda each: transforms.Compose([each])]
)
def test_a_transforms_class_is_refused_at_once(use):
    with pytest.raises(TypeError, match=r"add parentheses, as in HWC2CHW\("):
        use(ds.vision.HWC2CHW)


def test_a_duplicate_shares_no_memory_with_its_original(backend):
    dataset = ds.NumpySlicesDataset(np.zeros((2, 1 << 15)), "x").map(transforms.Duplicate(), "x", ["x", "y"])
    for x, y in rows_of(dataset):
        x += 1
        assert not y.any()


def test_the_old_module_names():
    import mdpipe.engine as de
    import mdpipe.transforms.py_transforms as py
    from mdpipe.engine.datasets import GeneratorDataset

    assert (de.Cifar10Dataset, de.config, GeneratorDataset) == (
        ds.Cifar10Dataset,
        ds.config,
        ds.GeneratorDataset,
    )
    assert py.Compose([py.OneHotOp(3)])(1).tolist() == [0, 1, 0]
    with pytest.raises(AttributeError, match="Nothing"):
        de.Nothing  # noqa: B018
    with pytest.raises(TypeError, match="only for isinstance"):
        ds.BatchDataset(numbers(2), 2)


class Rows:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index


class Stream:
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("kind", [Rows, Stream])
@pytest.mark.parametrize("read", ["part", "all", "loop"])
def test_a_dropped_dataset_frees_its_source_with_no_collection(kind, read, backend):
    source = kind()
    alive = weakref.ref(source)
    gc.disable()
    try:
        dataset = ds.GeneratorDataset(source, "x").map(lambda x: x).batch(2)
        rows = iter(dataset) if read == "loop" else dataset.create_dict_iterator(num_epochs=1)
        assert next(rows) and (read != "all" or len(list(rows)) == 1)
        del source, dataset, rows
        assert alive() is None
    finally:
        gc.enable()
