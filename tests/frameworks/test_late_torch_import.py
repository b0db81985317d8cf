"""A worker's two import hooks both act on a torch that the trainer has loaded and the template has not."""

import pytest

import mdpipe as ds


@pytest.mark.slow
def test_a_function_can_import_torch_in_a_row_once_the_trainer_has():
    pytest.importorskip("torch")

    def draw(value):
        import torch

        return torch.rand(()).item()

    def read(debug):
        ds.config.set_seed(1)
        ds.config.set_debug_mode(debug)
        data = ds.NumpySlicesDataset([0, 1, 2], ["x"], shuffle=False).map(draw, num_parallel_workers=1)
        return [float(x) for (x,) in data.create_tuple_iterator(num_epochs=1)]

    drawn = read(debug=False)
    assert len(set(drawn)) == 3
    assert drawn == read(debug=True)
