import json
from pathlib import Path

import numpy as np
import pytest
from fixture_files import write_image_folder, write_mnist
from support import digest, first_column, numbers, rows_of

import mdpipe as ds
from mdpipe import transforms, vision


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mnist("mnist", 12)
    write_image_folder("images", classes=("enum", "python"))
    Path("a.jsonl").write_text("".join(json.dumps({"x": list(range(n % 5 + 1))}) + "\n" for n in range(20)))
    ds.config.set_debug_mode(True)
    ds.config.set_seed(3)


def mnist(**arguments):
    return ds.MnistDataset(Path("mnist"), **arguments)


def lists(**arguments):
    return ds.JsonlDataset("a.jsonl", **arguments)


def chained():
    sampler = ds.RandomSampler(num_samples=3)
    sampler.add_child(ds.SubsetSampler(np.array([1, 3, 5, 7])))
    return sampler


def resampled():
    dataset = mnist(num_samples=5)
    dataset.add_sampler(ds.SequentialSampler(2))
    return dataset


AUGMENT = [
    vision.Decode(),
    vision.RandomCrop((10, 10), (1, 2, 3, 4), fill_value=(1, 2, 3), padding_mode=vision.Border.EDGE),
    transforms.RandomApply([transforms.Compose([vision.RandomRotation(30, vision.Inter.BILINEAR)])], 0.7),
    vision.RandomColorAdjust(0.4, (0.5, 1.5)),
    vision.Normalize(np.array([1.0, 2, 3]), [np.float32(4), 5, 6]),
    vision.ToType(np.float16),
]

PIPELINES = {
    "transforms": lambda: ds.ImageFolderDataset("images", class_indexing={"python": 4, "enum": 2}).map(
        AUGMENT
    ),
    "samplers": lambda: mnist(sampler=chained()).map(transforms.OneHot(10), "label", "hot").batch(2, True),
    "add_sampler": resampled,
    "bookkeeping": lambda: mnist().skip(1).take(7).repeat(2).rename("label", "y").project("y").shuffle(3),
    "stream": lambda: lists(num_samples=9).padded_batch(2, pad_info={"x": ([4], -1)}),
    "buckets": lambda: lists(shuffle=ds.Shuffle.FILES).bucket_batch_by_length(
        "x", [3, 9], [2, 3, 1], None, {"x": ([None], 7)}, True, True
    ),
    "mix": lambda: ds.mix([lists().repeat(), lists().repeat()], [1, 3]).pack("x", 4, False).take(9),
    "branches": lambda: ds.zip((mnist().project("label") + mnist().project("label"), lists())),
    "split twice": lambda: mnist().split([8, 4])[0].split([3, 5])[1],
    "split batches": lambda: lists(shuffle=False).padded_batch(2, pad_info={}).split([4, 6])[0],
    "shard": lambda: mnist().skip(2).shard(3, 1, steps_per_epoch=5).batch(2),
    "shard of a stream": lambda: lists().shard(3, 2, exact=True),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_round_trip(name):
    original = PIPELINES[name]()
    tree = ds.serialize(original, "pipeline.json")
    assert json.loads(Path("pipeline.json").read_text()) == tree
    expected = rows_of(original, 2)
    for copy in (ds.deserialize(tree), ds.deserialize(json_filepath="pipeline.json")):
        assert expected and digest(rows_of(copy, 2)) == digest(expected)
        assert ds.serialize(copy) == tree


def test_pool_settings_survive():
    dataset = mnist(num_parallel_workers=3).map(vision.HWC2CHW(), num_parallel_workers=4, pinned=True)
    with ds.deserialize(ds.serialize(dataset)).create_tuple_iterator() as rows:
        assert [op.num_parallel_workers for op in rows.stats().ops] == [3, 4]
        with pytest.raises(ValueError, match="from 4 to 4"):
            rows.resize("MapOp(ID:2)", 2)


def test_a_shard_from_the_launcher_is_found_again_on_each_rank(monkeypatch):
    tree = ds.serialize(mnist(shuffle=False).project("label").shard())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert first_column(ds.deserialize(tree)) == [1, 5, 9]


def test_version_1_loads():
    dataset = ds.deserialize(json_filepath=Path(__file__).with_name("pipeline_v1.json"))
    assert [(image.shape, label.tolist()) for image, label in rows_of(dataset)] == [((2, 4, 4, 1), [3, 5])]


def test_an_autotune_result_loads_with_its_settings():
    ds.config.set_debug_mode(False)
    ds.config.set_enable_autotune(True, "tuned")
    dataset = lists().padded_batch(4, pad_info={})
    expected = digest(rows_of(dataset))
    ds.config.set_debug_mode(True)
    document = json.loads(Path("tuned_0.json").read_text())
    document["tree"] |= {"num_parallel_workers": 1, "connector_queue_size": 9}
    loaded = ds.deserialize(document)
    assert digest(rows_of(loaded)) == expected
    with loaded.create_tuple_iterator() as rows:
        assert (rows.stats().ops[-1].num_parallel_workers, rows.stats().ops[-1].prefetch_size) == (1, 9)
    document["tree"]["collate_fn"] = {"python": "collate"}
    with pytest.raises(ValueError, match=r"collate_fn of Batch .* 'collate'.*load_autotune"):
        ds.deserialize(document)


class Mine(ds.MnistDataset):
    def __init__(self, children):
        super().__init__("mnist")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mnist().map([vision.HWC2CHW(), np.flipud]), "operations of Map .*'flipud'"),
        (lambda: mnist().map(transforms.RandomChoice([abs])), "operations of Map .*'abs'"),
        (lambda: mnist().map(vision.HWC2CHW(), worker_init=print), "worker_init of Map"),
        (lambda: mnist().filter(max), "predicate of Filter"),
        (lambda: mnist().batch(len), "batch_size of Batch"),
        (lambda: mnist().batch(2, per_batch_map=max), "per_batch_map of Batch"),
        (lambda: lists().bucket_batch_by_length("x", [2], [1, 1], len), "element_length_function"),
        (lambda: mnist(sampler=iter([1])), "sampler of MnistDataset"),
        (lambda: numbers(3), "data of NumpySlicesDataset"),
        (lambda: Mine(3), "class of Mine"),
    ],
)
def test_python_objects_are_named_and_no_file_is_written(make, message):
    with pytest.raises(ValueError, match=message):
        ds.serialize(make(), "pipeline.json")
    assert not Path("pipeline.json").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version is 2"),
        ('"version": 1,', "", 'no "version"'),
        ('"version": 1,', '"version": 1', "not valid JSON"),
        ('"Batch"', '"Apply"', "'Apply' cannot be made"),
        ('"MnistDataset"', '"Shuffle"', "'Shuffle' is not built into"),
        ('"Resize"', '"eval"', "'eval' is not built into"),
        ("Inter.AREA", "Inter.BEST", "'BEST' is missing or unknown"),
        ('"batch_size": 2', '"batch_size": "2"', "batch_size must be an int"),
        ('"batch_size"', '"rows"', "unexpected keyword argument 'rows'"),
        ('"children"', '"kids"', "'children' is missing"),
    ],
)
def test_a_damaged_file_is_refused_by_name(old, new, message):
    text = Path(__file__).with_name("pipeline_v1.json").read_text()
    assert old in text
    Path("damaged.json").write_text(text.replace(old, new))
    with pytest.raises(ValueError, match=rf"damaged\.json: .*{message}"):
        ds.deserialize(json_filepath="damaged.json")


def test_a_file_saved_by_an_editor_loads():
    Path("edited.json").write_text(json.dumps(ds.serialize(mnist())), encoding="utf-8-sig")
    assert len(ds.deserialize(json_filepath="edited.json")) == 12
