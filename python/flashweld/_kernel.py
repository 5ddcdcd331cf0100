"""How an op is described, once for PyTorch and NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from . import _native

Array = TypeVar("Array", bound=Any)
"""A `torch.Tensor` or a `numpy.ndarray`. A call's arrays are all of one kind, and so are its results."""

FLOATS = ("float32", "float16", "bfloat16")
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "bool": 1, "uint8": 1}


class Operand(NamedTuple):
    """An array without its contents. While `torch.compile` traces, the sizes may be symbols."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @staticmethod
    def dense(shape: Sequence[int], dtype: str) -> "Operand":
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return Operand(tuple(shape), tuple(strides[: len(shape)]), dtype)

    def transposed(self, first: int, second: int) -> "Operand":
        shape, strides = list(self.shape), list(self.strides)
        for axes in (shape, strides):
            axes[first], axes[second] = axes[second], axes[first]
        return Operand(tuple(shape), tuple(strides), self.dtype)

    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, Operand.dense(self.shape, self.dtype).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * ELEMENT_BYTES[self.dtype]


Operands = Mapping[str, Operand]
"""Those that a call has, by name."""


Run = Callable[..., Sequence[Any]]
GradientRule = Callable[[Sequence[Any], Sequence[Any], Sequence[bool], Any, Run], Sequence[Any]]
"""Gives the gradients of the first inputs. Only PyTorch calls one, with what was saved, the outputs' gradients (`None`
where the loss does not depend on one), whether each input needs one, the options, and `Library.run`."""


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    inputs: tuple[str, ...]
    """The first is always given, and has the call's device."""
    outputs: tuple[str, ...]
    options: Any
    """A `NamedTuple` class."""
    results: Callable[[Operands, Any], Operands]
    """Checks the inputs, and lays out the outputs."""
    plan: Callable[[_native.Device, list[int], Operands, Any], _native.Plan]
    takes: Callable[[str, Operand, bool], bool] = lambda name, operand, on_gpu: operand.is_dense()
    """Whether it reads an input with these strides. Any other is copied."""
    blanks: Mapping[str, float] = field(default_factory=dict)
    """What an output holds where nothing is computed, if that is not 0."""
    skips_rows: Callable[[Operands], bool] = lambda operands: False
    recorded: Callable[[Any], Any] = lambda options: options
    """The options of a call that autograd records, which may ask for outputs that only `gradients` sees."""
    saved: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]] = lambda inputs, outputs: ()
    """Picks what `gradients` needs."""
    gradients: GradientRule | None = None


def expect(operands: Operands, name: str, dtype: str, shape: Sequence[int]) -> None:
    """Checks an operand, if the call has it."""
    if (operand := operands.get(name)) is None:
        return
    if operand.dtype != dtype:
        raise TypeError(f"`{name}` must be {dtype}, not {operand.dtype}")
    if operand.shape != tuple(shape):
        raise ValueError(f"`{name}` must have the shape {tuple(shape)}, not {operand.shape}")


def expect_floats(name: str, dtype: str) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"`{name}` must be float32, float16 or bfloat16, not {dtype}")
