"""Opens devices, keeps plans, and runs them. A call with known layouts does no checking and no planning."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from . import _native
from ._kernel import Kernel, Operand

KEPT_PLANS = 1024
MOST_ALIGNMENT = _native.MOST_ALIGNMENT

Layout = tuple[Sequence[int], Sequence[int], Any, Any, int]
"""An array's shape, strides, type and device, and its address modulo `MOST_ALIGNMENT`, which is odd if its memory
does not hold its values."""


class Library(Hashable, Protocol):
    """What differs between PyTorch and NumPy. `like` is an array on the device that is meant."""

    functions: Any
    DTYPES: dict[str, Any]

    def run(self, kernel: Kernel, inputs: tuple[Any, ...], options: Any, /) -> Sequence[Any]:
        """Gives the outputs, with anything for one that the call lacks. Inputs that it lacks are `None`, or cut off."""

    def describe(self, arrays: Sequence[Any], /) -> tuple[list[Layout | None], list[int]]:
        """The layout of each, and the addresses of those that are not `None`."""

    def address(self, array: Any, /) -> int: ...
    def threads(self) -> int | None: ...
    def queue(self, like: Any, /) -> tuple[Callable[..., Any], int, Any]:
        """What makes a real array of a shape, strides and one of `DTYPES` where no tracer needs to see it, the current
        stream, and zeros for the counters if that is capturing a graph."""

    def dtype_name(self, dtype: Any, /) -> str: ...
    def allocate(self, like: Any, operand: Operand, fill: float | None = None, /) -> Any: ...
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


Launch = Callable[[Sequence[Any], list[int]], list[Any]]
"""Takes the inputs and the addresses that `describe` gave, and gives the outputs."""

shortcuts: dict[Hashable, Any] = {}
"""Where a library may keep what `prepare` gave it, under a key that it can make sooner than the layouts."""


@functools.lru_cache(KEPT_PLANS)
def prepare(library: Library, kernel: Kernel, options: Any, threads: int | None, *layouts: Layout | None) -> Launch:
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
    results = [outputs.get(name) for name in kernel.outputs]
    blanks = [(result, kernel.blanks.get(name, 0)) for name, result in zip(kernel.outputs, results, strict=True)]

    def blank(arrays: Sequence[Any]) -> list[Any]:
        return [result and library.allocate(arrays[0], result, fill) for result, fill in blanks]

    if any(0 in operand.shape for operand in operands.values()):
        return lambda arrays, addresses: blank(arrays)
    device = open_device(place, threads)

    def is_readable(name: str) -> bool:
        is_placed = given[name][4] % device.alignment == 0 and min(inputs[name].strides, default=0) >= 0
        return is_placed and kernel.takes(name, inputs[name], place != "cpu")

    # The outputs are laid out for the originals, as a compiler was told that they would be.
    copies = {name: Operand.dense(at.shape, at.dtype) for name, at in inputs.items() if not is_readable(name)}
    operands |= copies
    lengths = [operands[name].span() if name in operands else 0 for name in kernel.inputs + kernel.outputs]
    plan = kernel.plan(device, lengths, operands, options)
    run = _launcher(library, plan, results, blank if kernel.skips_rows(inputs) else None)

    def copy_and_run(arrays: Sequence[Any], _: list[int]) -> list[Any]:
        named = zip(kernel.inputs, arrays, strict=False)
        arrays = [library.copy(array) if name in copies else array for name, array in named]
        return run(arrays, library.describe(arrays)[1])

    return copy_and_run if copies else run


def _launcher(
    library: Library,
    plan: _native.Plan,
    results: Sequence[Operand | None],
    blank: Callable[[Sequence[Any]], list[Any]] | None,
) -> Launch:
    """`blank` makes the outputs if the kernel may leave some of their elements unwritten."""
    address, enqueue = library.address, plan.run
    layouts = [result and (result.shape, result.strides, library.DTYPES[result.dtype]) for result in results]
    scratch = ((plan.scratch_bytes,), (1,), library.DTYPES["uint8"]) if plan.scratch_bytes else None

    def run(arrays: Sequence[Any], addresses: list[int]) -> list[Any]:
        allocate, stream, zeros = library.queue(arrays[0])
        if blank:
            outputs = blank(arrays)
            addresses += [address(output) for output in outputs if output is not None]
        else:
            outputs = []
            for layout in layouts:
                outputs.append(output := layout and allocate(*layout))
                if layout:
                    addresses.append(address(output))
        room = scratch and allocate(*scratch)
        enqueue((stream, None if zeros is None else address(zeros), scratch and address(room)), addresses)
        return outputs

    return run


def launch(library: Library, kernel: Kernel, inputs: Sequence[Any], options: Hashable) -> list[Any]:
    """Runs a kernel on real arrays, on their device's current stream."""
    layouts, addresses = library.describe(inputs)
    return prepare(library, kernel, options, library.threads(), *layouts)(inputs, addresses)


def _forget_devices() -> None:
    """A forked child has none of its parent's threads, and cannot use its GPUs."""
    for cache in (prepare, _open_cpu, open_gpu):
        cache.cache_clear()
    shortcuts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_devices)
