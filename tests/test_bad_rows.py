"""Errors arrive in order, and the error modes skip or replace rows the same way on every back end."""

import numpy as np
import pytest
from fixture_files import write_image_folder
from support import first_column, numbers, rows_of

import mdpipe as ds

Mode = ds.ErrorSamplesMode


def failing_on(*bad):
    def check(x):
        if x in bad:
            raise KeyError(f"no {x}")
        return x

    return check


def test_an_error_names_op_and_row_after_all_good_batches(backend):
    dataset = numbers(2000).map(failing_on(1234, 1500), num_parallel_workers=3).batch(10)
    seen = []
    with dataset.create_tuple_iterator() as iterator, pytest.raises(ds.PipelineError) as caught:
        seen.extend(x.tolist() for (x,) in iterator)
    error = caught.value
    assert np.ravel(seen).tolist() == list(range(1230))
    assert (error.op, error.row, type(error.__cause__)) == ("MapOp(ID:3)", 1234, KeyError)
    assert "MapOp(ID:3) failed on row 1234 in epoch 1: KeyError: 'no 1234'" in str(error)
    assert "in check" in error.traceback
    assert iterator.state_dict()["step"] == 123


def test_a_built_in_transform_names_its_row_within_a_chunk(backend):
    images = [np.zeros((2 if row == 70 else 8, 8, 3), np.uint8) for row in range(100)]
    dataset = ds.GeneratorDataset(images, "image", shuffle=False).map(ds.vision.RandomCrop(4))
    with pytest.raises(ds.PipelineError, match="on row 70"):
        rows_of(dataset)


@pytest.mark.parametrize("op", ["source", "map", "filter", "flat_map", "batched", "per_batch_map", "length"])
def test_stop_iteration_cannot_pass_for_the_end_of_an_epoch(op):
    def stop(*_):
        raise StopIteration

    source = type("Source", (), {"__len__": lambda self: 5, "__getitem__": stop})()
    dataset = {
        "source": lambda: ds.GeneratorDataset(source, "x"),
        "map": lambda: numbers(5).map(stop),
        "filter": lambda: numbers(5).filter(stop),
        "flat_map": lambda: numbers(5).flat_map(stop),
        "batched": lambda: numbers(5).map(stop, batched=True),
        "per_batch_map": lambda: numbers(5).batch(2, per_batch_map=stop),
        "length": lambda: numbers(5).bucket_batch_by_length("x", [2], [1, 1], stop),
    }[op]()
    ds.config.set_debug_mode(True)
    with pytest.raises(ds.PipelineError, match="StopIteration"):
        rows_of(dataset)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (Mode.SKIP, [[1, 2, 4, 5], [7, 8, 9, 10]]),
        (Mode.REPLACE, [[1, 1, 2, 1], [4, 5, 7, 7], [8, 9, 10]]),
    ],
)
def test_skip_and_replace_keep_batches_full(backend, mode, expected):
    ds.config.set_error_samples_mode(mode)
    dataset = numbers(11).map(failing_on(0, 3)).map(failing_on(6)).batch(4)
    with dataset.create_tuple_iterator() as iterator:
        assert [[x.tolist() for (x,) in iterator] for _ in range(2)] == [expected] * 2
        bad = {(row.op, row.index, row.cause) for row in iterator.stats().bad_rows}
    assert bad == {(f"MapOp(ID:{op})", row, f"KeyError: 'no {row}'") for op, row in [(4, 0), (4, 3), (3, 6)]}


def test_without_a_batch_the_next_good_row_replaces_and_the_end_wraps(backend):
    ds.config.set_error_samples_mode(Mode.REPLACE)
    dataset = numbers(7).map(failing_on(0, 2, 3, 6))
    assert first_column(dataset, epochs=2) == [1, 1, 4, 4, 4, 5, 1] * 2


def test_a_batched_map_loses_only_the_bad_row(backend):
    ds.config.set_error_samples_mode(Mode.SKIP)
    check = failing_on(5)
    dataset = numbers(9).map(lambda xs: [check(x) for x in xs], batched=True, group_size=4)
    assert first_column(dataset) == [0, 1, 2, 3, 4, 6, 7, 8]


@pytest.mark.parametrize("mode", list(Mode))
def test_empty_truncated_and_foreign_files_among_images(tmp_path, mode):
    """DALI#3913"""
    write_image_folder(tmp_path, per_class=6)
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    bad = {files[2]: b"", files[5]: files[5].read_bytes()[:90], files[9]: b"<html>404</html>"}
    for path, content in bad.items():
        path.write_bytes(content)
    ds.config.set_error_samples_mode(mode)
    dataset = ds.ImageFolderDataset(tmp_path, shuffle=False).map(
        [ds.vision.Decode(), ds.vision.Resize((4, 4))]
    )
    with dataset.batch(3).create_tuple_iterator() as iterator:
        if mode is Mode.RETURN:
            with pytest.raises(ds.PipelineError, match=str(files[2])):
                list(iterator)
            return
        assert [len(image) for image, _ in iterator] == [3] * (3 if mode is Mode.SKIP else 4)
        assert {row.path for row in iterator.stats().bad_rows} == set(map(str, bad))


@pytest.mark.parametrize(("rows", "message"), [(1000, "11 of 11 rows were bad"), (4, "4 of 4 rows were bad")])
def test_a_broken_transform_cannot_skip_a_dataset_in_silence(backend, rows, message):
    ds.config.set_error_samples_mode(Mode.SKIP)
    with pytest.raises(ds.PipelineError, match=f"{message}.*set_max_bad_row_share.*ZeroDivisionError"):
        rows_of(numbers(rows).map(lambda x: 1 // 0))


def test_a_wrong_number_of_values_is_an_error_in_every_mode():
    ds.config.set_error_samples_mode(Mode.SKIP)
    ds.config.set_debug_mode(True)
    with pytest.raises(ds.PipelineError, match=r"2 values for the 1 columns \['x'\]"):
        rows_of(numbers(3).map(lambda x: (x, x)))


@pytest.mark.parametrize(
    "make", [lambda n: np.zeros(n, np.uint8), lambda n: "a" * n, lambda n: {"a": bytes(n)}]
)
def test_a_row_over_the_limit_is_refused_by_name(make):
    ds.config.set_debug_mode(True)
    ds.config.set_max_row_bytes(1000)
    with pytest.raises(ds.PipelineError, match=r"row 2 .*over the limit of 1,000.*set_max_row_bytes"):
        rows_of(numbers(4).map(lambda x: make(2000 if x == 2 else 10)))
