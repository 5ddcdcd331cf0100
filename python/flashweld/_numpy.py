"""NumPy as a `Library`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ._kernel import ELEMENT_BYTES, Kernel, Operand
from ._launch import MOST_ALIGNMENT, Layout, Library, launch

CACHE_LINE = 64

functions: Any = np
DTYPES = {name: name for name in ELEMENT_BYTES}
_library: Library = sys.modules[__name__]


def run(kernel: Kernel, inputs: tuple[Any, ...], options: Any) -> Sequence[Any]:
    for name, array in zip(kernel.inputs, inputs, strict=False):
        if array is not None and not isinstance(array, np.ndarray):
            raise TypeError(f"`{name}` must be a NumPy array, as `{kernel.inputs[0]}` is, not {type(array).__name__}")
    return launch(_library, kernel, inputs, options)


def describe(arrays: Sequence[Any]) -> tuple[list[Layout | None], list[int]]:
    layouts = [None if array is None else _layout(array) for array in arrays]
    return layouts, [address(array) for array in arrays if array is not None]


def _layout(array: Any) -> Layout:
    # A stride of no whole number of elements counts as a negative one, which forces a copy.
    strides = tuple(-1 if stride % array.itemsize else stride // array.itemsize for stride in array.strides)
    return array.shape, strides, array.dtype, "cpu", address(array) % MOST_ALIGNMENT


def address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def threads() -> int | None:
    return None


def queue(like: Any) -> tuple[Callable[..., Any], int, Any]:
    return lambda *operand: allocate(like, Operand(*operand)), 0, None


def dtype_name(dtype: Any) -> str:
    return str(dtype)


def allocate(like: Any, operand: Operand, fill: float | None = None) -> Any:
    memory = np.empty(operand.span() + CACHE_LINE, np.uint8)
    strides = [stride * ELEMENT_BYTES[operand.dtype] for stride in operand.strides]
    array = np.ndarray(operand.shape, operand.dtype, memory, -address(memory) % CACHE_LINE, strides)
    if fill is not None:
        array.fill(fill)
    return array


def copy(array: Any) -> Any:
    return np.array(array, order="C")


def cast(array: Any, dtype: str) -> Any:
    return array.astype(dtype, copy=False)


def arange(like: Any, count: int) -> Any:
    return np.arange(count, dtype=np.int32)


def seed(like: Any) -> Any:
    return np.random.randint(2**31 - 1, size=2, dtype=np.int32)


def autocast_dtype(like: Any) -> str | None:
    return None


def needs_gradient(arrays: Sequence[Any]) -> bool:
    return False


def readable(array: Any) -> Any:
    return array
