import numpy as np
import pytest
from reading import shipped

from mdpipe import samplers as s
from mdpipe._ops.order import Selection, Sequential, Shuffled
from mdpipe._readers.slices import SlicesReader

TEN = SlicesReader({"label": np.arange(10) // 4})


def select(sampler=None, reader=TEN, num_samples=None, shuffle=None, num_shards=None, shard_id=None):
    return s._select(reader, num_samples, shuffle, sampler, num_shards, shard_id)


def epoch(selection, key=1):
    return shipped(selection).indices(key, selection.positions(np.arange(selection.length))).tolist()


def with_child(parent, child):
    parent.add_child(child)
    return parent


@pytest.mark.parametrize("rows", [1, 2, 1000, 2**17, 2**17 + 1, 150_001])
def test_a_shuffle_is_a_permutation_whatever_the_chunks(rows):
    order = Shuffled(rows)
    whole = order.indices(7, np.arange(rows))
    assert np.array_equal(np.sort(whole), np.arange(rows))
    places = np.arange(0, rows, 1 + rows // 20)
    assert [order.indices(7, np.array([place]))[0] for place in places] == whole[places].tolist()


@pytest.mark.parametrize("rows", [100_000, 200_000])
def test_a_shuffle_mixes_well_and_differs_by_key(rows):
    places = np.arange(rows)
    first, second = (Shuffled(rows).indices(key, places) for key in (0, 1))
    for a, b in ((places, first), (first[1:], first[:-1]), (first, second)):
        cells = np.histogram2d(a, b, 20)[0]
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 480  # Chi-squared, 361 degrees.


def test_a_huge_order_needs_no_table():
    found = Shuffled(10**15).indices(3, np.arange(10**15 - 100, 10**15))
    assert len(set(found.tolist())) == 100
    assert 0 <= found.min() < 10**14 < found.max() < 10**15


def test_orders_stay_the_same_between_releases():
    """A saved position means nothing under another permutation."""
    assert Shuffled(10).indices(1, np.arange(10)).tolist() == [9, 0, 5, 4, 8, 1, 2, 6, 7, 3]
    assert Shuffled(10**9).indices(1, np.arange(3)).tolist() == [795019121, 718802847, 809647758]


def test_shards_wrap_round_unless_exact():
    shards = [epoch(select(shuffle=False, num_shards=4, shard_id=n)) for n in range(4)]
    assert shards == [[0, 4, 8], [1, 5, 9], [2, 6, 0], [3, 7, 1]]
    exact = [epoch(Selection(Sequential(2), 3, n, exact=True)) for n in range(3)]
    assert exact == [[0], [1], []]
    assert epoch(Selection(Sequential(2), 8, 5)) == [1]


def test_shuffled_shards_stride_one_permutation():
    whole = epoch(select())
    assert [epoch(select(num_shards=2, shard_id=n)) for n in range(2)] == [whole[::2], whole[1::2]]
    assert epoch(select(num_shards=2, shard_id=1, num_samples=2)) == whole[1:4:2]
    assert epoch(select(num_samples=8)) == whole[:8]


@pytest.mark.parametrize(
    ("sampler", "mindspore_gave"),
    [
        (s.SequentialSampler(3, 4), [3, 4, 5, 6]),
        (s.SequentialSampler(8, 4), [8, 9]),
        (s.SequentialSampler(None, 0), list(range(10))),
        (s.DistributedSampler(4, 3, False, 9), [3, 7, 1]),
        (s.DistributedSampler(4, 0, False, offset=1), [3, 7]),
        (s.DistributedSampler(4, 1, False, offset=1), [0, 4, 8]),
        (s.DistributedSampler(4, 3, False, offset=0), [3, 7]),
        (s.DistributedSampler(4, 1, False, offset=4), [1, 5, 9]),
        (s.SubsetSampler([1, 1, 5], 2), [1, 1]),
        (with_child(s.SequentialSampler(1, 2), s.DistributedSampler(2, 1, False)), [3, 5]),
        (with_child(s.DistributedSampler(2, 1, False), s.SequentialSampler(1, 5)), [2, 4, 1]),
        ([], []),
        (3, [3]),
        (range(3), [0, 1, 2]),
        (np.array([2, 1]), [2, 1]),
    ],
)
def test_fixed_samplers_agree_with_mindspore(sampler, mindspore_gave):
    assert epoch(select(sampler)) == mindspore_gave


def test_random_samplers():
    assert sorted(epoch(select(s.RandomSampler(False, 14)))) == list(range(10))
    drawn = epoch(select(s.RandomSampler(True, 14)))
    assert len(set(drawn)) < len(drawn) == 10
    orders = {tuple(epoch(select(s.SubsetRandomSampler([1, 5, 7])), key)) for key in range(60)}
    assert len(orders) == 6
    assert {tuple(sorted(each)) for each in orders} == {(1, 5, 7)}


def test_weighted_draws_follow_the_weights():
    drawn = epoch(select(s.WeightedRandomSampler([0, 1, 0, 3, 0]), range(20_000)))
    assert set(drawn) == {1, 3}
    assert drawn.count(3) / len(drawn) == pytest.approx(0.75, abs=0.015)
    once = select(s.WeightedRandomSampler([1, 0, 3], 3, replacement=False))
    passes = [once.indices(key, np.arange(3)).tolist() for key in range(1000)]
    assert passes.count([2, 0, 1]) + passes.count([0, 2, 1]) == 1000
    assert passes.count([2, 0, 1]) == pytest.approx(750, abs=50)


def test_pk_sampler_gives_a_run_of_each_class():
    assert [row // 4 for row in epoch(select(s.PKSampler(3)))] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    passes = [epoch(select(s.PKSampler(2, shuffle=True)), key) for key in range(60)]
    assert {row for rows in passes for row in rows} == set(range(10))
    runs = {tuple(row // 4 for row in rows) for rows in passes}
    assert len(runs) == 6
    assert all(run[::2] == run[1::2] for run in runs)


def test_a_users_sampler_is_left_to_the_trainer():
    class Backwards(s.Sampler):
        def __iter__(self):
            return reversed(range(self.dataset_size))

    own = Backwards()
    assert select(own) is own
    assert list(own) == list(range(9, -1, -1))
    limited = select(Backwards(2))
    assert [list(limited), list(limited)] == [[9, 8], [9, 8]]


def test_descriptions_tell_selections_apart():
    samplers = [[1, 2], [2, 1], s.SubsetRandomSampler([1, 2]), s.PKSampler(1), s.PKSampler(2), None]
    samplers += [s.WeightedRandomSampler([1, 2]), s.WeightedRandomSampler([2, 1]), s.RandomSampler(True)]
    assert len({select(sampler).describe() for sampler in samplers}) == len(samplers)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: select(s.SubsetSampler([1]), shuffle=False), RuntimeError, "sampler and shuffle"),
        (lambda: select(s.SubsetSampler([1]), num_samples=1), RuntimeError, "sampler and num_samples"),
        (lambda: select([1], num_shards=2, shard_id=0), RuntimeError, "sampler and num_shards"),
        (lambda: select(num_shards=2), RuntimeError, "shard_id"),
        (lambda: select(num_shards=2, shard_id=2), ValueError, "shard_id must be from 0 to 1"),
        (lambda: select(shuffle=1), TypeError, "shuffle"),
        (lambda: select(num_samples=-1), ValueError, "num_samples"),
        (lambda: select([10]), ValueError, "index 10"),
        (lambda: select([-1]), ValueError, "index -1"),
        (lambda: select([True, False]), TypeError, "ints"),
        (lambda: select("abc"), TypeError, "sampler"),
        (lambda: select(s.SequentialSampler(10)), ValueError, "start_index"),
        (lambda: s.WeightedRandomSampler([0, 0]), ValueError, "weights"),
        (lambda: select(s.WeightedRandomSampler([1] * 11)), ValueError, "11 weights"),
        (lambda: select(s.WeightedRandomSampler([1], replacement=False)), ValueError, "without replacement"),
        (lambda: select(s.PKSampler(1, class_column="y")), ValueError, "class_column"),
        (lambda: select(s.PKSampler(1), range(3)), ValueError, "labels"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, error, words):
    with pytest.raises(error, match=words):
        make()
