"""PyTorch as a `Library`, and each kernel as a custom op.

The dispatcher costs more than a small kernel does, so a call goes through it only when something is watching: a
compiler, a tracer, a tensor subclass or a dispatch mode.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from . import _native
from ._kernel import ELEMENT_BYTES, Kernel, Operand
from ._launch import KEPT_PLANS, MOST_ALIGNMENT, Launch, Layout, Library, launch, prepare, shortcuts

functions: Any = torch
_library: Library = sys.modules[__name__]
_internal: Any = torch._C
_guards = _internal._dynamo.guards
_PLAIN = (torch.Tensor, torch.nn.Parameter)
DTYPES = {name: getattr(torch, name) for name in (*ELEMENT_BYTES, "int64")}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    str: "str",
    int | None: "SymInt?",
    float | None: "float?",
    str | None: "str?",
}

address = torch.Tensor.data_ptr
threads = torch.get_num_threads
_read = _native.LayoutReader(_PLAIN, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)).read


class _Call(NamedTuple):
    """What eager calls with the same options and layouts share."""

    kernel: Kernel
    options: Any
    start: Launch
    hidden: tuple[None, ...]
    """Stands for all outputs but the first, if the caller did not ask for them. Autograd need not track those."""


def is_watched() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or _internal._len_torch_dispatch_stack()
        or _internal._are_functorch_transforms_active()
        or _internal._is_tracing()
    )


def run(kernel: Kernel, inputs: tuple[Any, ...], options: Any) -> Sequence[Any]:
    if forward_ad._current_level >= 0:
        _refuse_tangents(kernel, inputs)
    reading = None if is_watched() else _read(inputs) or _read_attributes(inputs)
    # A backward kernel's first input is a gradient, which autograd may give as zeros that have no memory.
    if reading is None or inputs[0]._is_zerotensor():
        return _dispatch(kernel, inputs, options)
    layouts, addresses, has_gradient = reading
    is_recorded = has_gradient and torch.is_grad_enabled()
    key = kernel, options, is_recorded, threads(), layouts
    if (call := shortcuts.get(key)) is None:
        if len(shortcuts) >= KEPT_PLANS:
            shortcuts.clear()
        call = shortcuts[key] = _prepare_call(kernel, inputs, options, is_recorded)
    outputs: Sequence[Any] = _apply((call, addresses), *inputs) if is_recorded else call.start(inputs, addresses)
    return outputs


def _read_attributes(inputs: Sequence[Any]) -> tuple[Hashable, list[int], bool] | None:
    """`_read` where DLPack does not serve, as before PyTorch 2.10. It has no reading of what needs the dispatcher."""
    if any(tensor is not None and type(tensor) not in _PLAIN for tensor in inputs) or inputs[0].is_meta:
        return None
    if not _internal._has_storage(inputs[0]):
        # It is a batch of gradients, as `is_grads_batched` makes.
        return None
    layouts, addresses = describe(inputs)
    return tuple(layouts), addresses, needs_gradient(inputs)


def _prepare_call(kernel: Kernel, inputs: Sequence[Any], asked: Any, is_recorded: bool) -> _Call:
    options = kernel.recorded(asked) if is_recorded else asked
    start = prepare(_library, kernel, options, threads(), *describe(inputs)[0])
    return _Call(kernel, options, start, () if options == asked else (None,) * len(kernel.outputs[1:]))


def _dispatch(kernel: Kernel, inputs: Sequence[Any], options: Any) -> Sequence[Any]:
    _require_tensors(kernel, inputs)
    missing = [None] * (len(kernel.inputs) - len(inputs))
    options = kernel.recorded(options) if needs_gradient(inputs) else options
    outputs = getattr(torch.ops.flashweld, kernel.name).default(*inputs, *missing, *options)
    return outputs if len(kernel.outputs) > 1 else [outputs]


def _require_tensors(kernel: Kernel, inputs: Sequence[Any]) -> None:
    for name, tensor in zip(kernel.inputs, inputs, strict=False):
        if tensor is not None and not isinstance(tensor, torch.Tensor):
            raise TypeError(f"`{name}` must be a tensor, as `{kernel.inputs[0]}` is, not {type(tensor).__name__}")


def _refuse_tangents(kernel: Kernel, inputs: Sequence[Any]) -> None:
    for name, tensor in zip(kernel.inputs, inputs, strict=False):
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"`{name}` has a tangent, and flashweld has no forward-mode derivatives")


def describe(tensors: Sequence[Any]) -> tuple[list[Layout | None], list[int]]:
    layouts: list[Layout | None] = []
    addresses = []
    for tensor in tensors:
        if tensor is None:
            layouts.append(None)
        else:
            addresses.append(start := tensor.data_ptr())
            offset = start % MOST_ALIGNMENT | tensor.is_neg()
            layouts.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, offset))
    return layouts, addresses


def queue(like: Any) -> tuple[Callable[..., Any], int, Any]:
    """The allocators are those of the code of `torch.compile`, which take a third of the time."""
    if (ordinal := like.get_device()) < 0:
        return _guards._empty_strided_cpu, 0, None
    if ordinal != _internal._cuda_getDevice():
        # That allocator and the test for a capture know only the current device.
        with torch.cuda.device(ordinal):
            _, stream, zeros = queue(like)
        return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype), stream, zeros
    # Graphs that were captured on one stream may be replayed on several at once, so they share no counters.
    is_capturing = _internal._cuda_isCurrentStreamCapturing()
    zeros = like.new_zeros(_native.RESIDENT_BYTES, dtype=torch.uint8) if is_capturing else None
    return _guards._empty_strided_cuda, _internal._cuda_getCurrentRawStream(ordinal), zeros


def dtype_name(dtype: Any) -> str:
    return _NAMES[dtype] if dtype in _NAMES else str(dtype).removeprefix("torch.")


def allocate(like: Any, operand: Operand, fill: float | None = None) -> Any:
    shape, strides, dtype = operand
    tensor = like.new_empty_strided(shape, strides, dtype=DTYPES[dtype])
    return tensor if fill is None else tensor.fill_(fill)


def copy(tensor: Any) -> Any:
    return tensor.clone(memory_format=torch.contiguous_format)


def cast(tensor: Any, dtype: str) -> Any:
    return tensor if tensor.dtype == DTYPES[dtype] else tensor.to(dtype=DTYPES[dtype])


def arange(like: Any, count: int) -> Any:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def seed(like: Any) -> Any:
    """Drawn on the device, so it follows the generator through CUDA graphs and activation checkpointing."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=like.device)


def autocast_dtype(like: Any) -> str | None:
    if not _internal._is_any_autocast_enabled() or like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return None
    return dtype_name(torch.get_autocast_dtype(like.device.type))


def needs_gradient(tensors: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                return True
    return False


def readable(tensor: Any) -> Any:
    return None if is_watched() or type(tensor) not in _PLAIN or not tensor.is_cpu else tensor.numpy(force=True)


def _remember(context: Any, kernel: Kernel, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> None:
    context.call = kernel, options
    context.save_for_backward(*kernel.saved(inputs, outputs))
    context.set_materialize_grads(False)


def _gradients(context: Any, needs: Sequence[bool], upstream: Sequence[Any]) -> Sequence[Any]:
    kernel, options = context.call
    if kernel.gradients is None:
        raise NotImplementedError(f"flashweld's {kernel.name} has no gradient")
    if upstream[0] is None and all(gradient is None for gradient in upstream):
        return [None] * len(needs)
    found = kernel.gradients(context.saved_tensors, upstream, needs, options, run)
    if True in needs[len(found) :]:
        name = kernel.inputs[needs.index(True, len(found))]
        raise NotImplementedError(f"flashweld's {kernel.name} has no gradient for `{name}`")
    return [found[index] if is_needed else None for index, is_needed in enumerate(needs)]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, placed: tuple[_Call, list[int]], *inputs: Any) -> tuple[Any, ...]:
        (kernel, options, start, hidden), addresses = placed
        outputs = start(inputs, addresses)
        _remember(context, kernel, inputs, options, outputs)
        return (outputs[0], *hidden) if hidden else tuple(outputs)

    @staticmethod
    def backward(context: Any, *upstream: Any) -> tuple[Any, ...]:
        return None, *_gradients(context, context.needs_input_grad[1:], upstream)


# What `Function.apply` adds to this is for functorch, which takes the op instead.
_apply: Any = super(torch.autograd.function._SingleLevelFunction, _Differentiable).apply


def register(kernel: Kernel) -> None:
    """Defines `torch.ops.flashweld.<name>`. An output that a call does not have is an empty tensor."""
    count = len(kernel.inputs)

    def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        return arguments[:count], kernel.options(*arguments[count:])

    def complete(like: Any, outputs: Sequence[Any]) -> Any:
        tensors = tuple(like.new_empty(0) if output is None else output for output in outputs)
        return tensors if len(tensors) > 1 else tensors[0]

    def compute(*arguments: Any) -> Any:
        return complete(arguments[0], launch(_library, kernel, *split(arguments)))

    def infer(*arguments: Any) -> Any:
        tensors, options = split(arguments)
        given = [(name, tensor) for name, tensor in zip(kernel.inputs, tensors, strict=True) if tensor is not None]
        inputs = {name: Operand(tuple(at.shape), at.stride(), dtype_name(at.dtype)) for name, at in given}
        like, results = tensors[0], kernel.results(inputs, options)
        return complete(like, [allocate(like, results[name]) if name in results else None for name in kernel.outputs])

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _remember(ctx, kernel, *split(inputs), output if isinstance(output, tuple) else [output])

    def differentiate(context: Any, *upstream: Any) -> tuple[Any, ...]:
        return *_gradients(context, context.needs_input_grad[:count], upstream), *[None] * len(kernel.options._fields)

    parameters = [f"Tensor {kernel.inputs[0]}", *(f"Tensor? {name}" for name in kernel.inputs[1:])]
    parameters += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in kernel.options.__annotations__.items()]
    schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(kernel.outputs))})"
    op = torch.library.custom_op(f"flashweld::{kernel.name}", compute, mutates_args=(), schema=schema)
    op.register_fake(infer)
    op.register_autograd(differentiate, setup_context=remember)
