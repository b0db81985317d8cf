"""state_dict and load_state_dict: the same stream from any step, without reading it all again."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import debug_mode, numbers, plain, run_script

import mdpipe as ds

SAMPLE = Path(__file__).parent / "formats" / "state_v1.json"


def documents(count=9):
    return numbers(count, shuffle=True).map(lambda x: np.arange(x % 5) + 10 * x + np.random.randint(5))


def generated():
    def generate():
        for number in range(7):
            yield np.array([number, random.randrange(100)])

    return ds.GeneratorDataset(generate, "x")


def blocks(**arguments):
    table = pa.table({"x": range(11)})
    return ds.ArrowDataset(pa.Table.from_batches(table.to_batches(max_chunksize=3)), **arguments)


class Total:
    total = 0

    def __call__(self, x):
        self.total += int(x)
        return self.total


PIPELINES = {
    "batch": lambda: numbers(11, shuffle=True).map(lambda x: x + ds.rng().random()).batch(3),
    "generator": lambda: generated().shuffle(3),
    "blocks": lambda: blocks(shuffle=True, num_shards=2, shard_id=1),
    "filter and flat_map": lambda: (
        numbers(8).filter(lambda x: x % 3).flat_map(lambda x: [x] * (x % 4)).shuffle(4)
    ),
    "pack, then shuffle": lambda: documents().shuffle(3).pack("x", 3).shuffle(3),
    "buckets": lambda: documents(12).bucket_batch_by_length("x", [2, 4], [3, 2, 2]).shuffle(2),
    "mix": lambda: ds.mix([documents().repeat(), generated().repeat()], [2, 1]).shuffle(3).take(12),
    "zip and concat": lambda: ds.zip((numbers(4) + blocks(), generated().rename("x", "y"))).shuffle(3),
    "repeat, skip, project": lambda: (
        numbers(4, shuffle=True).skip(1).repeat(3).shuffle(4).batch(2).project("x")
    ),
    "varying batch": lambda: numbers(9).batch(lambda info: info.get_batch_num() + 1).shuffle(2),
    "batched map": lambda: (
        numbers(9).map(lambda xs: [sum(xs)] * len(xs), batched=True, group_size=4).shuffle(3)
    ),
    "split": lambda: generated().split([4, 3])[0].shuffle(2),
    "stateful": lambda: numbers(5, shuffle=True).map(Total(), stateful=True).batch(2),
    "sampler": lambda: numbers(9, shuffle=None, sampler=Odd()).shuffle(2),
}


class Odd:
    def __iter__(self):
        return iter(range(1, 9, 2))


@pytest.mark.parametrize("name", PIPELINES)
def test_resume_from_every_step(name):
    """data#1437: at batch 0, mid-epoch, at the last batch and after it, for two more epochs."""
    ds.config.set_seed(3)
    dataset, states, expected = PIPELINES[name](), [], []
    with debug_mode(), dataset.create_tuple_iterator(output_numpy=True) as reference:
        while expected.count(None) < 3:
            states.append(json.dumps(reference.state_dict()))
            expected.append(plain(next(reference, None)))
    ds.config.set_seed(99)  # the state brings its own
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        for at, state in enumerate(states[: expected.index(None) + 2]):
            iterator.load_state_dict(json.loads(state))
            assert [plain(next(iterator, None)) for _ in expected[at:]] == expected[at:]


def test_a_new_process_continues_an_unseeded_run(tmp_path):
    source = """
        import json, sys
        import numpy as np
        import mdpipe as ds

        ds.config.set_num_parallel_workers(int(sys.argv[1]))
        rows = ds.NumpySlicesDataset(np.arange(60), "x").map(lambda x: x + np.random.rand())
        rows = rows.shuffle(9).batch(4)
        with rows.create_tuple_iterator(output_numpy=True) as iterator:
            if sys.argv[1] == "1":
                [next(iterator) for _ in range(6)]
                json.dump(iterator.state_dict(), open("state.json", "w"))
            else:
                iterator.load_state_dict(json.load(open("state.json")))
            print([x.tolist() for _ in range(2) for (x,) in iterator])
    """
    first, second = run_script(tmp_path, source, 1), run_script(tmp_path, source, 3)
    assert first == second
    assert (first[0], len(json.loads(first[1]))) == (0, 9 + 15)


class Logged:
    def __init__(self, size, path):
        self.size, self.path = size, path

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            print(index, file=file)
        return np.full(3, index)


def test_rows_that_were_used_up_are_not_read_again(tmp_path):
    """datasets#7901: saved inside a shuffle buffer and a packing step."""
    log = tmp_path / "reads"
    dataset = ds.GeneratorDataset(Logged(300, log), "x").shuffle(50).pack("x", 7, drop_remainder=False)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        for _ in range(61):
            next(iterator)
        state, rest = iterator.state_dict(), np.concatenate([x for (x,) in iterator])
    log.unlink()
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        iterator.load_state_dict(state)
        np.testing.assert_array_equal(np.concatenate([x for (x,) in iterator]), rest)
    assert sorted(map(int, log.read_text().split())) == sorted(set(rest.tolist()))


def test_an_indexed_source_seeks_to_row_ten_million(tmp_path):
    log = tmp_path / "reads"
    dataset = ds.GeneratorDataset(Logged(10**7 + 4, log), "x").batch(2)
    with debug_mode(), dataset.create_tuple_iterator() as iterator:
        iterator._run._at.step = 5 * 10**6
        state = iterator.state_dict()
    with dataset.create_tuple_iterator(num_epochs=1) as iterator:
        iterator.load_state_dict(state)
        assert len(list(iterator)) == 2
    assert len(log.read_text().split()) == 4


def test_a_file_source_reads_on_from_its_row_group(tmp_path):
    pq.write_table(pa.table({"x": range(1000)}), tmp_path / "a.parquet", row_group_size=100)
    dataset = ds.ParquetDataset(tmp_path, shuffle=False).batch(10)
    with dataset.create_tuple_iterator() as iterator:
        for _ in range(75):
            next(iterator)
        state = iterator.state_dict()
    with dataset.create_tuple_iterator(num_epochs=1) as iterator:
        iterator.load_state_dict(state)
        assert np.concatenate([x for (x,) in iterator]).tolist() == list(range(750, 1000))
        assert iterator.stats().ops[0].rows == 250


class OwnState:
    def __init__(self, path):
        self.at, self.path = 0, path

    def __iter__(self):
        while self.at < 20_000:
            self.at += 1
            if self.at == 1:
                self.path.touch()
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_generator_may_supply_its_own_state(tmp_path):
    began = tmp_path / "began"
    dataset = ds.GeneratorDataset(OwnState(began), "x").batch(1000)
    with dataset.create_tuple_iterator(num_epochs=1) as iterator:
        for _ in range(15):
            next(iterator)
        state = iterator.state_dict()
    began.unlink()
    with dataset.create_tuple_iterator(num_epochs=1) as iterator:
        iterator.load_state_dict(state)
        assert [int(x[0]) for (x,) in iterator] == list(range(15_001, 20_000, 1000))
    assert not began.exists()


class Rewinds:
    """Its own iterator. It has no place until `__iter__`, which also rewinds it."""

    def __iter__(self):
        self.cursor = {"at": 0}
        return self

    def __next__(self):
        if self.cursor["at"] == 9:
            raise StopIteration
        self.cursor["at"] += 1
        return self.cursor["at"]

    def state_dict(self):
        return dict(self.cursor)

    def load_state_dict(self, state):
        self.cursor.update(state)


class OpenFromTheStart(Rewinds):
    def __init__(self):
        self.cursor = {"at": 0}


class TakesItsStateFirst(OpenFromTheStart):
    def __iter__(self):
        self.cursor = vars(self).pop("given", {"at": 0})
        return self

    def load_state_dict(self, state):
        self.given = state


@pytest.mark.parametrize("source", [Rewinds, OpenFromTheStart, TakesItsStateFirst])
def test_a_source_that_is_its_own_iterator_resumes(source, caplog):
    ds.config.set_debug_mode(True)
    with ds.GeneratorDataset(source(), "x").create_tuple_iterator(output_numpy=True) as iterator:
        got = [int(next(iterator)[0]) for _ in range(4)]
        state = iterator.state_dict()
    with ds.GeneratorDataset(source(), "x").create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(state)
        assert got + [int(x) for _ in range(3) for (x,) in iterator] == list(range(1, 10)) * 3
    assert not caplog.text


def test_a_source_whose_state_counts_epochs_is_told_that_each_starts_afresh(caplog):
    class Counts:
        epoch = 0

        def __iter__(self):
            yield from range(10 * self.epoch, 10 * self.epoch + 3)
            self.epoch += 1

        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    with (
        debug_mode(),
        ds.GeneratorDataset(Counts(), "x").create_tuple_iterator(output_numpy=True) as iterator,
    ):
        assert [int(x) for _ in range(3) for (x,) in iterator] == [0, 1, 2] * 3
    assert caplog.text.count("every epoch starts from its first state_dict()") == 1


def test_a_generator_that_does_not_repeat_itself_is_an_error_not_wrong_rows():
    dataset = ds.GeneratorDataset(lambda: iter(np.random.default_rng().random(9)), "x")
    with debug_mode(), dataset.create_tuple_iterator() as iterator:
        for _ in range(4):
            next(iterator)
        state = iterator.state_dict()
    with dataset.create_tuple_iterator() as iterator:
        iterator.load_state_dict(state)
        with pytest.raises(ds.PipelineError, match="other rows when it was run again"):
            next(iterator)


def test_the_state_is_no_larger_than_the_buffers_need():
    def size_after(dataset, steps):
        with dataset.create_tuple_iterator() as iterator:
            for _ in range(steps):
                next(iterator)
            return len(json.dumps(iterator.state_dict()))

    assert size_after(numbers(50_000, shuffle=True).batch(100), 400) < 500
    streaming = numbers(1000).repeat().filter(lambda x: x % 3).shuffle(100).batch(100)
    assert size_after(streaming, 400) < 100 * 40


def saved_state(dataset, steps=3):
    with dataset.create_tuple_iterator() as iterator:
        for _ in range(steps):
            next(iterator)
        return iterator.state_dict()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: numbers(20).batch(2), "it has GeneratorOp.* > ShuffleOp"),
        (lambda: numbers(21).shuffle(4).batch(2), r"GeneratorOp\(ID:4\) has other data"),
        (lambda: numbers(20).shuffle(5).batch(2), r"ShuffleOp\(ID:3\) has other data or arguments"),
        (lambda: numbers(20).shuffle(4).batch(3), r"batches of 2"),
    ],
)
def test_a_state_from_another_pipeline_is_refused_by_name(other, message):
    with debug_mode(), other().create_tuple_iterator() as iterator, pytest.raises(ValueError, match=message):
        iterator.load_state_dict(saved_state(numbers(20).shuffle(4).batch(2)))


def test_a_mutated_state_gives_the_right_rows_or_a_clear_error():
    ds.config.set_debug_mode(True)
    dataset, chance, refused = PIPELINES["pack, then shuffle"](), random.Random(0), 0
    text = json.dumps(saved_state(dataset, 2))
    with dataset.create_tuple_iterator() as iterator:
        iterator.load_state_dict(json.loads(text))
        expected = plain(next(iterator))
        for _ in range(1500):
            at = chance.randrange(len(text))
            piece = chance.choice(["", "0", "9", "-1", "null", "[]", "1e400", '"', " ", "[" * 50])
            try:
                state = json.loads(text[:at] + piece + text[at + chance.randint(0, 3) :])
            except ValueError:
                continue
            try:
                iterator.load_state_dict(state)
            except ValueError as error:
                assert "damaged" in str(error) or "version" in str(error)
                refused += 1
            else:
                assert plain(next(iterator)) == expected
        with pytest.raises(TypeError, match="must be a dict"):
            iterator.load_state_dict(text)
    assert refused > 200


def sample_pipeline():
    first = ds.NumpySlicesDataset(np.arange(60).reshape(20, 3), "x").filter(lambda x: x[0] % 4).repeat()
    second = ds.GeneratorDataset(lambda: (np.arange(100, 100 + n) for n in range(9)), "x").repeat()
    return ds.mix([first, second], [3, 1]).shuffle(5).pack("x", 4).batch(2)


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_version_still_opens(backend, version):
    sample = json.loads(SAMPLE.with_name(f"state_v{version}.json").read_text())
    assert sample["state"]["version"] == version
    with sample_pipeline().create_tuple_iterator() as iterator:
        iterator.load_state_dict(sample["state"])
        assert [next(iterator)[0].tolist() for _ in sample["next"]] == sample["next"]
