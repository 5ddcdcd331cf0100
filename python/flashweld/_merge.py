"""Joins attention over two sets of keys."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import library_of, registered
from ._kernel import Array, Kernel, Operand, Operands, Run, expect, expect_floats

INPUTS = ("output_a", "lse_a", "output_b", "lse_b")


class Options(NamedTuple):
    """It has none."""


def _results(operands: Operands, options: Options) -> Operands:
    shape, _, dtype = operands["output_a"]
    expect_floats("output_a", dtype)
    expect(operands, "output_b", dtype, shape)
    for name in ("lse_a", "lse_b"):
        expect(operands, name, "float32", shape[:-1])
    return {"output": Operand.dense(shape, dtype), "lse": Operand.dense(shape[:-1], "float32")}


def _plan(device: _native.Device, lengths: list[int], operands: Operands, options: Options) -> _native.Plan:
    (*rows, dim), _, dtype = operands["output"]
    return _native.plan_merge(device, lengths, dtype, math.prod(rows), dim)


def _gradients(
    saved: Sequence[Any], results: Sequence[Any], needs: Sequence[bool], options: Options, run: Run
) -> Sequence[Any]:
    (merged, merged_lse, *inputs), (upstream, upstream_lse), found = saved, results, []
    upstream = merged.new_zeros(merged.shape) if upstream is None else upstream
    for output, lse in (inputs[:2], inputs[2:]):
        has_keys = lse != -math.inf
        share = (lse - merged_lse).exp().where(has_keys, 0)
        by_row = ((output.float() - merged) * upstream).sum(-1) + (0 if upstream_lse is None else upstream_lse)
        found += [(upstream * share[..., None]).to(merged.dtype), (share * by_row).where(has_keys, 0)]
    return found


MERGE = registered(
    Kernel(
        "merge_attention",
        INPUTS,
        ("output", "lse"),
        Options,
        _results,
        _plan,
        saved=lambda inputs, outputs: (*outputs, *inputs),
        gradients=_gradients,
    )
)


def merge_attention(output_a: Array, lse_a: Array, output_b: Array, lse_b: Array) -> tuple[Array, Array]:
    """The attention of some queries over two sets of keys, from their attention over each.

    Outputs are `(..., tokens, heads, dim)` and log-sum-exps `(..., heads, tokens)`, as the `flash_attn` functions
    return them. A part whose log-sum-exp is -∞ adds nothing.
    """
    library = library_of(output_a, "output_a")
    rows = tuple(output_a.shape[:-1])
    for name, lse in [("lse_a", lse_a), ("lse_b", lse_b)]:
        if len(rows) < 2 or tuple(lse.shape) != (*rows[:-2], rows[-1], rows[-2]):
            shapes = f"{tuple(lse.shape)} does not suit {tuple(output_a.shape)}"
            raise ValueError(
                f"`{name}` must be (..., heads, tokens) and `output_a` (..., tokens, heads, dim): {shapes}"
            )
    output, lse = library.run(MERGE, (output_a, lse_a.swapaxes(-1, -2), output_b, lse_b.swapaxes(-1, -2)), Options())
    return output, lse.swapaxes(-1, -2)
