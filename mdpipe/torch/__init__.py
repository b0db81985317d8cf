"""For PyTorch: `DataLoader` in place of torch's, and `tensors` for any mdpipe dataset."""

from mdpipe.torch._accelerate import prepare, prepare_trainer
from mdpipe.torch._loader import DataLoader
from mdpipe.torch._tensors import tensors

__all__ = ["DataLoader", "prepare", "prepare_trainer", "tensors"]
