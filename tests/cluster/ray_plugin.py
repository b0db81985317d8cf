"""The pytest plugin of the run that test_on_ray.py starts: a cluster, on which the shared tests run."""

import os

import pytest
from benchmark import loopback

import mdpipe as ds
from mdpipe._runtime.ray import RayCluster
from mdpipe.dataset import _launch

REPRESENTATIVE = {
    "test_values_dtypes_and_shapes_survive",
    "test_images_and_classes_of_the_trainer_survive",
    "test_an_error_names_op_and_row_after_all_good_batches",
    "test_a_users_sampler_runs_in_the_trainer_when_its_epoch_begins",
}


def pytest_collection_modifyitems(items):
    everything = os.environ.get("MDPIPE_RAY_SUITE") == "all"
    shared = [
        item
        for item in items
        if getattr(item, "callspec", None) and item.callspec.params.get("backend") == "local"
    ]
    shared = [item for item in shared if everything or item.originalname in REPRESENTATIVE]
    assert not shared or everything or {item.originalname for item in shared} == REPRESENTATIVE
    for item in shared:
        if item.originalname == "test_a_spent_iterator_is_an_error_not_an_empty_epoch":
            reason = "a generator object cannot leave its process"
            item.add_marker(pytest.mark.xfail(reason=reason, raises=ds.PipelineError, strict=True))
    items[:] = shared + [item for item in items if item.path.name == "ray_cases.py"]


@pytest.fixture(scope="session", autouse=True)
def cluster():
    with loopback.cluster([1, 1]) as nodes:
        yield nodes


@pytest.fixture(autouse=True)
def all_on_ray(request, monkeypatch, fresh_config):
    """A shared test's pipelines run as if each ended in distribute()."""
    if "backend" in request.fixturenames:
        make_plan = _launch.make_plan
        monkeypatch.setattr(
            _launch, "make_plan", lambda root, *rest: make_plan(root.on(RayCluster("")), *rest)
        )
        ds.config.set_num_parallel_workers(1)
