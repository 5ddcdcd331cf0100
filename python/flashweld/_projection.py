"""The kernels that read packed weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import library_of, registered
from ._kernel import Kernel, Operand, Operands, Run, expect, expect_floats

MATRICES = ("weight", "second_weight", "third_weight")


class Options(NamedTuple):
    """One matrix is a matmul, two are gate and up, and three are Q, K and V."""

    weight_types: str
    """With commas between them."""
    rows: int
    kv_rows: int
    """Those of the second and the third matrix."""
    columns: int
    epsilon: float | None = None
    gelu: bool = False
    head_dim: int = 0
    rotary_dim: int = 0
    interleaved: bool = False
    gradient_dtype: str = "float32"
    output_dtype: str = "float32"


def _results(operands: Operands, options: Options) -> Operands:
    tokens, dtype = operands["input"].shape[:-1], options.output_dtype
    expect_floats("input", operands["input"].dtype)
    expect(operands, "input", operands["input"].dtype, (*tokens, options.columns))
    expect(operands, "norm", "float32", [options.columns])
    expect(operands, "bias", "float32", [options.rows + 2 * options.kv_rows])
    expect(operands, "positions", "int32", tokens)
    if "third_weight" not in operands:
        return {"output": Operand.dense((*tokens, options.rows), dtype)}
    widths = {"output": options.rows, "keys": options.kv_rows, "values": options.kv_rows}
    dim = options.head_dim
    return {name: Operand.dense((*tokens, width // dim, dim), dtype) for name, width in widths.items()}


def _plan(device: _native.Device, lengths: list[int], operands: Operands, options: Options) -> _native.Plan:
    (*tokens, _), _, dtype = operands["input"]
    dtypes = dtype, options.output_dtype
    return _native.plan_projection(device, lengths, options, math.prod(tokens), "bias" in operands, dtypes)


def _plan_dequantize(device: _native.Device, lengths: list[int], operands: Operands, options: Options) -> _native.Plan:
    matrix = options.weight_types, options.rows, options.columns
    return _native.plan_dequantize(device, lengths, matrix, math.prod(operands["indices"].shape))


def dequantize(weight: Any, options: Options) -> Any:
    library = library_of(weight, "weight")
    return library.run(DEQUANTIZE, (weight, library.arange(weight, options.rows)), options)[0]


def _gradients(
    saved: Sequence[Any], results: Sequence[Any], needs: Sequence[bool], options: Options, run: Run
) -> Sequence[Any]:
    upstream = results[0]
    if "," in options.weight_types:
        raise NotImplementedError("FusedQKV and FusedGateUp have no gradient: train through QuantizedLinear instead")
    cast = library_of(upstream, "the gradient").cast
    weight = dequantize(saved[0], options)
    return [cast(upstream, options.gradient_dtype) @ cast(weight, options.gradient_dtype)]


PROJECT = registered(
    Kernel(
        "projection",
        ("input", *MATRICES, "norm", "bias", "turns", "positions"),
        ("output", "keys", "values"),
        Options,
        _results,
        _plan,
        saved=lambda inputs, outputs: inputs[1:2],
        gradients=_gradients,
    )
)
DEQUANTIZE = registered(
    Kernel(
        "dequantize",
        ("weight", "indices"),
        ("output",),
        Options,
        lambda operands, options: {"output": Operand.dense((*operands["indices"].shape, options.columns), "float32")},
        _plan_dequantize,
    )
)
