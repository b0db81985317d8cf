"""`.ci/run` gives JAX four CPU devices."""

import numpy as np
import pytest

pytest.importorskip("jax")

import jax
from support import numbers

import mdpipe as ds
from mdpipe.jax import arrays

pytestmark = pytest.mark.slow


def by_rows():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))


def test_the_loss_falls_on_sharded_batches():
    x = np.random.default_rng(0).normal(size=(512, 8)).astype(np.float32)
    dataset = ds.NumpySlicesDataset({"x": x, "y": x @ np.arange(8.0)}).batch(32)
    step = jax.jit(jax.value_and_grad(lambda weights, x, y: ((x @ weights - y) ** 2).mean()))
    weights, losses = jax.numpy.zeros(8), []
    with arrays(dataset, by_rows()) as batches:
        for _ in range(3):
            for x, y in batches:
                assert len(x.addressable_shards) == jax.device_count()
                loss, gradient = step(weights, x, y)
                weights -= 0.05 * gradient
                losses.append(float(loss))
        assert batches.stats().steps == len(losses) == 48
    print(f"JAX on {jax.device_count()} devices: loss {losses[0]:.3f} to {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 100


def test_held_arrays_stay_intact_on_their_device():
    dataset = numbers(120).map(lambda x: np.full((128, 128), x, np.float32)).batch(2)
    with arrays(dataset, jax.devices()[-1], as_dict=True) as batches:
        held = [batch["x"] for batch in batches]
    assert held[0].devices() == {jax.devices()[-1]}
    assert [np.unique(batch).tolist() for batch in held] == [[i, i + 1] for i in range(0, 120, 2)]


def test_what_jax_would_change_or_refuse_is_named():
    ds.config.set_debug_mode(True)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        list(arrays(ds.NumpySlicesDataset(np.array([2**40]))))
    if jax.device_count() > 1:
        with pytest.raises(ValueError, match="drop_remainder"):
            list(arrays(numbers(1).batch(4), by_rows()))


def test_offloading_keeps_the_sharding(caplog):
    ds.config.set_debug_mode(True)
    images = np.arange(8 * 4 * 4 * 3).astype(np.uint8).reshape(8, 4, 4, 3)
    dataset = ds.NumpySlicesDataset(images, "x", shuffle=False).map(ds.vision.ToTensor(), offload=True)
    by_lines = jax.sharding.NamedSharding(by_rows().mesh, jax.sharding.PartitionSpec(None, None, "rows"))
    for sharding in (by_rows(), by_lines):
        assert not caplog.records
        ((x,),) = arrays(dataset.batch(8), sharding)
        assert x.sharding.is_equivalent_to(sharding, 4)
        np.testing.assert_allclose(x, images.transpose(0, 3, 1, 2) / 255, rtol=1e-6)
    assert ("other axes than the batch's" in caplog.text) == (jax.device_count() > 1)


def test_on_a_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no GPU")
    with arrays(numbers(64).batch(8), jax.devices("gpu")[0]) as batches:
        assert [int(x.sum()) for (x,) in batches] == np.arange(64).reshape(8, 8).sum(1).tolist()
