"""Chooses between PyTorch and NumPy. PyTorch is imported at once if it is there, as no trace could do that later."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _numpy
from ._kernel import Kernel
from ._launch import Library

__all__ = ["HAS_TORCH", "Module", "_torch", "library_of", "registered", "torch"]

HAS_TORCH = importlib.util.find_spec("torch") is not None

if TYPE_CHECKING or HAS_TORCH:
    import torch
    from torch.nn import Module

    from . import _torch
else:

    class Module:
        """What a layer needs of `torch.nn.Module`."""

        _buffers: Mapping[str, Any] = {}

        def register_buffer(self, name: str, array: Any) -> None:
            setattr(self, name, array)

        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            return self.forward(*arguments, **keywords)


def library_of(array: Any, name: str) -> Library:
    if HAS_TORCH and isinstance(array, torch.Tensor):
        return _torch
    if isinstance(array, np.ndarray):
        return _numpy
    raise TypeError(f"`{name}` must be a PyTorch tensor or a NumPy array, not {type(array).__name__}")


def registered(kernel: Kernel) -> Kernel:
    if HAS_TORCH:
        _torch.register(kernel)
    return kernel
