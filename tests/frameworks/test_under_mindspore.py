"""MindSpore needs an environment of its own, which .ci/run makes."""

import sys

import numpy as np
import pytest

pytest.importorskip("mindspore")

import mindspore
import psutil
from mindspore import nn, train
from PIL import Image
from support import first_column, numbers, rows_of

import mdpipe as ds
from mdpipe.mindspore import as_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_left():
    """MindSpore keeps a dataset that it has trained on for as long as the process lives."""


@pytest.mark.parametrize("wrap", [as_dataset, lambda dataset: dataset], ids=["as_dataset", "as it is"])
def test_the_loss_falls_under_model_train(wrap):
    labels = np.arange(512, dtype=np.int32) % 2
    x = np.random.default_rng(0).normal(size=(512, 8)).astype(np.float32) + labels[:, None].astype(np.float32)
    fed = wrap(ds.NumpySlicesDataset({"x": x, "label": labels}).batch(32))
    network = nn.Dense(8, 2)
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    model = train.Model(network, loss, nn.SGD(network.trainable_params(), 0.1), metrics={"accuracy"})
    losses = []
    record = train.LambdaCallback(
        on_train_step_end=lambda context: losses.append(float(context.original_args().net_outputs))
    )
    model.train(4, fed, callbacks=[record])
    assert len(losses) == 64
    assert wrap is not as_dataset or fed.stats().steps == 64
    print(f"MindSpore: loss {np.mean(losses[:4]):.3f} to {np.mean(losses[-4:]):.3f}")
    assert np.mean(losses[-4:]) < 0.7 * np.mean(losses[:4])
    assert model.eval(fed)["accuracy"] > 0.8


def test_mindspores_own_pipeline_reads_the_same_epochs():
    ds.config.set_seed(1)
    dataset = numbers(10, shuffle=True).batch(4)
    fed = as_dataset(dataset)
    assert isinstance(fed, mindspore.dataset.Dataset)
    rows = fed.create_dict_iterator(num_epochs=2, output_numpy=True)
    assert [row["x"].tolist() for _ in range(2) for row in rows] == first_column(dataset, 2)
    with pytest.raises(ValueError, match="no end"):
        as_dataset(dataset.repeat())


def test_mindspores_dtypes_do_not_make_workers_import_it():
    steps = [ds.transforms.TypeCast(mindspore.int32), ds.vision.ToType(data_type=mindspore.float32)]
    dataset = numbers(4).map(ds.transforms.Compose(steps))
    with dataset.create_tuple_iterator(output_numpy=True) as rows:
        assert next(rows)[0].dtype == np.float32
        (pid, *_) = rows.stats().ops[1].pids
        assert [each.path for each in psutil.Process(pid).memory_maps() if "libmindspore" in each.path] == []
    assert any("libmindspore" in each.path for each in psutil.Process().memory_maps())


def test_its_global_seed_counts_where_ours_is_not_set(monkeypatch):
    ds.config.set_debug_mode(True)
    monkeypatch.setattr(sys.modules["mindspore.common.seed"], "_GLOBAL_SEED", None)  # put back afterwards
    dataset = numbers(50, shuffle=True)
    assert ds.config.get_seed() is None
    mindspore.set_seed(7)
    theirs = first_column(dataset)
    ds.config.set_seed(7)
    assert first_column(dataset) == theirs
    ds.config.set_seed(8)
    assert first_column(dataset) != theirs


def test_rows_that_are_its_tensors_are_stacked_and_padded(backend):
    rows = ds.GeneratorDataset(
        lambda: (mindspore.Tensor(np.arange(n, dtype=np.int32)) for n in (2, 2, 1)), "x"
    )
    ((batch,),) = rows_of(rows.take(2).batch(2))
    assert (batch.dtype, batch.tolist()) == (np.int32, [[0, 1], [0, 1]])
    assert first_column(rows.padded_batch(3, pad_info={})) == [[[0, 1], [0, 1], [0, 0]]]


def test_as_dataset_stacks_pil_images():
    ds.config.set_debug_mode(True)
    images = numbers(2).map(lambda x: Image.new("RGB", (3, 2), (int(x), 0, 0))).batch(2)
    (batch,) = next(as_dataset(images).create_tuple_iterator())
    assert (batch.shape, batch.dtype) == ((2, 2, 3, 3), mindspore.uint8)
    assert batch.asnumpy()[:, 0, 0, 0].tolist() == [0, 1]


def test_sink_mode_names_the_cure():
    from mindspore.train._utils import _exec_datagraph

    ds.config.set_debug_mode(True)
    with pytest.raises(TypeError, match="as_dataset"):
        _exec_datagraph(numbers(4).batch(2), 2)
