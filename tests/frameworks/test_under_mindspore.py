"""Run by scripts/check_frameworks.py."""

import numpy as np
import pytest

pytest.importorskip("mindspore")

import mindspore
from mindspore import nn, train
from support import first_column, numbers

import mdpipe as ds
from mdpipe.mindspore import as_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_left():
    """MindSpore keeps a dataset that it has trained on for as long as the process lives."""


def test_the_loss_falls_under_model_train():
    labels = np.arange(512, dtype=np.int32) % 2
    x = np.random.default_rng(0).normal(size=(512, 8)).astype(np.float32) + labels[:, None].astype(np.float32)
    fed = as_dataset(ds.NumpySlicesDataset({"x": x, "label": labels}).batch(32))
    network = nn.Dense(8, 2)
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    model = train.Model(network, loss, nn.SGD(network.trainable_params(), 0.1), metrics={"accuracy"})
    losses = []
    record = train.LambdaCallback(
        on_train_step_end=lambda context: losses.append(float(context.original_args().net_outputs))
    )
    model.train(4, fed, callbacks=[record])
    assert fed.stats().steps == len(losses) == 64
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
