"""Opens devices, keeps plans, and runs them. A call with known layouts does no checking and no planning."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import _native
from ._kernel import Kernel, Operand

KEPT_PLANS = 1024
MOST_ALIGNMENT = 16

Layout = tuple[Sequence[int], Sequence[int], Any, Any, int]
"""An array's shape, strides, type and device, and its address modulo `MOST_ALIGNMENT`, which is odd if its memory
does not hold its values."""


class Library(Hashable, Protocol):
    """What differs between PyTorch and NumPy. `like` is an array on the device that is meant."""

    functions: Any
    DTYPES: dict[str, Any]

    def run(self, kernel: Kernel, inputs: Sequence[Any], options: Any, /) -> Sequence[Any]:
        """Gives the outputs, with anything for one that the call lacks. Inputs that it lacks are `None`, or cut off."""

    def describe(self, arrays: Sequence[Any], /) -> tuple[list[Layout | None], list[int]]:
        """The layout of each, and the addresses of those that are not `None`."""

    def address(self, array: Any, /) -> int: ...
    def threads(self) -> int | None: ...
    def stream(self, like: Any, /) -> tuple[int, Any]:
        """The current stream, and zeros for the counters if it is capturing a graph."""

    def dtype_name(self, dtype: Any, /) -> str: ...
    def allocate(self, like: Any, operand: Operand, fill: float | None = None, /) -> Any: ...
    def allocator(self, like: Any, /) -> Callable[..., Any]:
        """What makes a real array of a shape, strides and one of `DTYPES`, where no tracer needs to see it."""

    def copy(self, array: Any, /) -> Any: ...
    def cast(self, array: Any, dtype: str, /) -> Any: ...
    def arange(self, like: Any, count: int, /) -> Any: ...
    def seed(self, like: Any, /) -> Any: ...
    def autocast_dtype(self, like: Any, /) -> str | None: ...
    def needs_gradient(self, arrays: Sequence[Any], /) -> bool: ...
    def readable(self, array: Any, /) -> Any:
        """The contents as a NumPy array, or `None` if getting them would wait for a GPU or break a trace."""


def _search_for_nvrtc() -> None:
    wheels = importlib.util.find_spec("nvidia")
    packages = (wheels and wheels.submodule_search_locations) or []
    _native.search_for_nvrtc([*(Path(package).parent for package in packages), Path(sys.prefix)])


@functools.cache
def _open_cpu(threads: int | None) -> _native.Device:
    return _native.Device.cpu(threads)


@functools.cache
def open_gpu(ordinal: int) -> _native.Device | None:
    _search_for_nvrtc()
    return _native.Device.cuda(ordinal)


def open_device(name: str, threads: int | None) -> _native.Device:
    kind, _, ordinal = name.partition(":")
    if kind == "cpu":
        return _open_cpu(threads)
    if kind != "cuda":
        raise ValueError(f"the device must be cpu or cuda, not {name}")
    if (device := open_gpu(int(ordinal or 0))) is None:
        raise RuntimeError(f"there is no NVIDIA GPU {name}")
    return device


class _Prepared(NamedTuple):
    copied: Sequence[int]
    """The inputs that must be copied first."""
    outputs: Sequence[Any]
    """The allocator's arguments for each, or `None`."""
    blanks: Sequence[tuple[Operand | None, float]]
    """Stands for `outputs` if the kernel may leave some of them unwritten."""
    plan: _native.Plan | None
    scratch: Any


@functools.lru_cache(KEPT_PLANS)
def _prepare(library: Library, kernel: Kernel, options: Any, threads: int | None, *layouts: Layout | None) -> _Prepared:
    for name, option in zip(options._fields, options, strict=True):
        # A tensor is hashed by its identity, so its plan would outlive its value.
        if not (option is None or isinstance(option, str | Real | np.bool_)):
            raise TypeError(f"`{name}` must be a plain number, not {type(option).__name__}")
    given = {name: layout for name, layout in zip(kernel.inputs, layouts, strict=False) if layout}
    inputs = {name: Operand(tuple(at[0]), tuple(at[1]), library.dtype_name(at[2])) for name, at in given.items()}
    place = str(given[kernel.inputs[0]][3])
    for name, (*_, other, _) in given.items():
        if str(other) != place:
            raise ValueError(f"`{name}` is on {other}, but `{kernel.inputs[0]}` is on {place}")
    outputs = kernel.results(inputs, options)
    operands = {**inputs, **outputs}
    is_empty = any(0 in operand.shape for operand in operands.values())
    is_filled = is_empty or kernel.skips_rows(inputs)
    blanks = [(outputs.get(name), kernel.blanks.get(name, 0)) for name in kernel.outputs] if is_filled else []
    if is_empty:
        return _Prepared((), (), blanks, None, None)

    device = open_device(place, threads)

    def is_readable(name: str) -> bool:
        is_placed = given[name][4] % device.alignment == 0 and min(inputs[name].strides, default=0) >= 0
        return is_placed and kernel.takes(name, inputs[name], place != "cpu")

    # The outputs are laid out for the originals, as a compiler was told that they would be.
    copies = {name: Operand.dense(at.shape, at.dtype) for name, at in inputs.items() if not is_readable(name)}
    operands |= copies
    lengths = [operands[name].span() if name in operands else 0 for name in kernel.inputs + kernel.outputs]
    plan = kernel.plan(device, lengths, operands, options)
    results = [at and (at.shape, at.strides, library.DTYPES[at.dtype]) for at in map(outputs.get, kernel.outputs)]
    scratch = ((plan.scratch_bytes,), (1,), library.DTYPES["uint8"]) if plan.scratch_bytes else None
    return _Prepared([kernel.inputs.index(name) for name in copies], results, blanks, plan, scratch)


def launch(library: Library, kernel: Kernel, inputs: Sequence[Any], options: Hashable) -> list[Any]:
    """Runs a kernel on real arrays, on their device's current stream."""
    layouts, addresses = library.describe(inputs)
    copied, results, blanks, plan, scratch = _prepare(library, kernel, options, library.threads(), *layouts)
    if copied:
        inputs = [library.copy(array) if index in copied else array for index, array in enumerate(inputs)]
        addresses = library.describe(inputs)[1]
    address, like = library.address, inputs[0]
    allocate = library.allocator(like)
    if blanks:
        outputs = [operand and library.allocate(like, operand, fill) for operand, fill in blanks]
    else:
        outputs = [result and allocate(*result) for result in results]
    if plan is not None:
        for output in outputs:
            if output is not None:
                addresses.append(address(output))
        stream, zeros = library.stream(like)
        room = scratch and allocate(*scratch)
        plan.run((stream, None if zeros is None else address(zeros), scratch and address(room)), addresses)
    return outputs


def _forget_devices() -> None:
    """A forked child has none of its parent's threads, and cannot use its GPUs."""
    for cache in (_prepare, _open_cpu, open_gpu):
        cache.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
