"""The kernels behind every attention function: the forward and the backward pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import registered
from ._kernel import FLOATS, Kernel, Operand, Operands, Run, expect, expect_floats
from ._launch import Library

TENSORS = ("query", "key", "value")
INPUTS = (
    *TENSORS,
    *("attn_mask", "sinks", "alibi_slopes", "seed"),
    *("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "block_table"),
)
GRADIENTS = tuple(f"{name}_gradient" for name in INPUTS[:5])
BY_ROW = (*TENSORS, "output", "upstream")
"""The inputs that may have any strides but the last."""
MATRIX_STEP = 8
"""A GPU's matrix instructions need strides that are multiples of this, and nothing else is nearly as fast."""

Strides = tuple[int, int, int]


class Options(NamedTuple):
    scale: float | None = None
    before: int | None = None
    after: int | None = None
    top_left: bool = False
    soft_cap: float | None = None
    dropout: float | None = None
    precision: str | None = None
    head_major: bool = False
    """Whether heads come before tokens in the shapes."""
    log_sum_exp: bool = False
    # The backward pass alone reads these.
    bias_gradient: bool = False
    sink_gradient: bool = False


class Call(NamedTuple):
    """What becomes Rust's `Attention`."""

    dtype: str
    batch: int
    queries: tuple[bool, int]
    keys: tuple[str, int, int, int]
    heads: tuple[int, int]
    dims: tuple[int, int]
    strides: list[Strides]
    mask: tuple[bool, tuple[int, int], list[int]] | None
    alibi: bool
    sinks: bool
    log_sum_exp: bool
    options: Options


def _by_token(operand: Operand, head_major: bool) -> Operand:
    """The same memory by batch, token, head and dimension. A packed tensor is a batch of one."""
    if len(operand.shape) == 3:
        return Operand((1, *operand.shape), (0, *operand.strides), operand.dtype)
    return operand.transposed(1, 2) if head_major else operand


def _shaped_like(operand: Operand, dim: int, options: Options) -> Operand:
    """Rows of `dim` elements, with heads and tokens in the order that the operand has them in memory."""
    if options.head_major and operand.strides[1] < operand.strides[2]:
        batch, heads, tokens, _ = operand.shape
        return Operand.dense((batch, tokens, heads, dim), operand.dtype).transposed(1, 2)
    return Operand.dense((*operand.shape[:-1], dim), operand.dtype)


def _score_shape(operands: Operands, options: Options) -> tuple[int, int, int, int]:
    batch, queries, heads, _ = _by_token(operands["query"], options.head_major).shape
    keys = _by_token(operands["key"], options.head_major).shape[1]
    if offsets := operands.get("cu_seqlens_q"):
        batch = math.prod(offsets.shape) - 1
    if table := operands.get("block_table"):
        keys *= table.shape[-1]
    return batch, heads, queries, keys


def _check(operands: Operands, options: Options) -> None:
    if missing := [name for name in TENSORS if name not in operands]:
        raise TypeError(f"`{missing[0]}` is None")
    query = operands["query"]
    expect_floats("query", query.dtype)
    for name, offsets in zip(TENSORS, ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k"), strict=True):
        rank, shape = 3 if offsets in operands else 4, operands[name].shape
        if len(shape) != rank:
            raise ValueError(f"`{name}` must have {rank} dimensions, but its shape is {shape}")
    key, value = operands["key"], operands["value"]
    scores = batch, heads, _, _ = _score_shape(operands, options)
    is_pooled = "cu_seqlens_k" in operands or "block_table" in operands
    expect(operands, "key", query.dtype, (key.shape[0] if is_pooled else batch, *key.shape[1:-1], query.shape[-1]))
    expect(operands, "value", query.dtype, (*key.shape[:-1], value.shape[-1]))
    kv_heads = _by_token(key, options.head_major).shape[2]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"the {heads} heads of `query` do not divide among the {kv_heads} of `key`")
    if query.shape[-1] == 0:
        raise ValueError("the last dimension of `query` is 0")

    for name in ("sinks", "alibi_slopes"):
        expect(operands, name, "float32", [heads])
    for name, size in [("seed", 2), ("cu_seqlens_q", batch + 1), ("cu_seqlens_k", batch + 1), ("cache_seqlens", batch)]:
        expect(operands, name, "int32", [size])
    if table := operands.get("block_table"):
        expect(operands, "block_table", "int32", [batch, table.shape[-1]])
    if mask := operands.get("attn_mask"):
        if mask.dtype not in ("bool", query.dtype):
            raise TypeError(f"`attn_mask` must be bool or {query.dtype}, not {mask.dtype}")
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        if len(mask.shape) > 4 or any(size != 1 and size != full for size, full in sizes):
            raise ValueError(f"`attn_mask` has the shape {mask.shape}, which does not broadcast to {scores}")


def _forward_results(operands: Operands, options: Options) -> Operands:
    _check(operands, options)
    query = operands["query"]
    results = {"output": _shaped_like(query, operands["value"].shape[-1], options)}
    if options.log_sum_exp:
        batch, tokens, heads, _ = _by_token(query, options.head_major).shape
        results["lse"] = Operand.dense((batch, heads, tokens)[4 - len(query.shape) :], "float32")
    return results


def _backward_results(operands: Operands, options: Options) -> Operands:
    forward = _forward_results(operands, options._replace(log_sum_exp=True))
    for name, like in [("output", "output"), ("upstream", "output"), ("lse", "lse")]:
        expect(operands, name, forward[like].dtype, forward[like].shape)
    results = {f"{name}_gradient": _shaped_like(operands[name], operands[name].shape[-1], options) for name in TENSORS}
    if options.bias_gradient:
        results["attn_mask_gradient"] = Operand.dense(_score_shape(operands, options), operands["query"].dtype)
    if options.sink_gradient:
        results["sinks_gradient"] = Operand.dense(operands["sinks"].shape, "float32")
    return results


def _takes(name: str, operand: Operand, on_gpu: bool) -> bool:
    if name not in BY_ROW:
        return name == "attn_mask" or operand.is_dense()
    *strides, step = operand.strides
    *sizes, dim = operand.shape
    is_ragged = any(size > 1 and stride % MATRIX_STEP for size, stride in zip(sizes, strides, strict=True))
    is_slow = on_gpu and is_ragged and operand.dtype != "float32" and dim % MATRIX_STEP == 0
    return (step == 1 or dim == 1) and not is_slow


def _strides(operand: Operand, options: Options) -> Strides:
    shape, strides, _ = _by_token(operand, options.head_major)
    batch, token, head = (stride if size > 1 else shape[3] for size, stride in zip(shape[:3], strides, strict=False))
    return batch, token, head


def _call(operands: Operands, options: Options) -> Call:
    scores = batch, heads, queries, keys = _score_shape(operands, options)
    pages, tokens, kv_heads, dim = _by_token(operands["key"], options.head_major).shape
    storages = {"block_table": "paged", "cu_seqlens_k": "packed", "cache_seqlens": "padded"}
    storage = next((storage for name, storage in storages.items() if name in operands), "each")
    mask = None
    if given := operands.get("attn_mask"):
        strides = [stride if size > 1 else 0 for size, stride in zip(given.shape, given.strides, strict=True)]
        mask = given.dtype == "bool", scores[2:], [0] * (4 - len(strides)) + strides
    return Call(
        dtype=operands["query"].dtype,
        batch=batch,
        queries=("cu_seqlens_q" in operands, queries),
        keys=(storage, tokens, pages, keys // tokens),
        heads=(heads, kv_heads),
        dims=(dim, operands["value"].shape[-1]),
        strides=[*(_strides(operands[name], options) for name in (*TENSORS, "output")), (heads * queries, 1, queries)],
        mask=mask,
        alibi="alibi_slopes" in operands,
        sinks="sinks" in operands,
        log_sum_exp="lse" in operands,
        options=options,
    )


def _plan_backward(device: _native.Device, lengths: list[int], operands: Operands, options: Options) -> _native.Plan:
    strides = [_strides(operands[name], options) for name in (*GRADIENTS[:3], "upstream")]
    wanted = options.bias_gradient, options.sink_gradient
    return _native.plan_attention_backward(device, lengths, _call(operands, options), strides, wanted)


def _gradients(
    saved: Sequence[Any], results: Sequence[Any], needs: Sequence[bool], options: Options, run: Run
) -> Sequence[Any]:
    upstream, by_row = results
    if True in needs[3:5]:
        options = options._replace(bias_gradient=needs[3], sink_gradient=needs[4])
    found = () if upstream is None else run(BACKWARD, (upstream, *saved), options)
    if by_row is not None:
        output, lse, *inputs = saved
        # A score's gradient is p * (upstream · value - upstream · output). These make it p * by_row.
        unit, zeros = output.new_zeros(output.shape), inputs[2].new_zeros(inputs[2].shape)
        unit[..., 0] = 1
        by_row = (by_row if options.head_major else by_row.transpose(-1, -2))[..., None].to(unit.dtype)
        more = list(run(BACKWARD, (unit, unit * -by_row, lse, *inputs[:2], zeros, *inputs[3:]), options))
        more[2] = zeros
        found = (
            [None if one is None else one + other for one, other in zip(found, more, strict=True)] if found else more
        )
    if options.bias_gradient:
        found = [*found[:3], found[3].sum_to_size(saved[5].shape), found[4]]
    return found


def _is_packed(operands: Operands) -> bool:
    return "cu_seqlens_q" in operands


FORWARD = registered(
    Kernel(
        "attention",
        INPUTS,
        ("output", "lse"),
        Options,
        _forward_results,
        lambda device, lengths, operands, options: _native.plan_attention(device, lengths, _call(operands, options)),
        takes=_takes,
        blanks={"lse": -math.inf},
        skips_rows=_is_packed,
        recorded=lambda options: options._replace(log_sum_exp=True),
        saved=lambda inputs, outputs: (*outputs, *inputs),
        gradients=_gradients,
    )
)
BACKWARD = registered(
    Kernel(
        "attention_backward",
        ("upstream", "output", "lse", *INPUTS),
        GRADIENTS,
        Options,
        _backward_results,
        _plan_backward,
        takes=_takes,
        skips_rows=_is_packed,
    )
)


def attend(
    library: Library,
    query: Any,
    key: Any,
    value: Any,
    options: Options,
    mask: Any = None,
    sinks: Any = None,
    slopes: Any = None,
    indices: Sequence[Any] = (),
) -> Sequence[Any]:
    """The output and, if `options` asks for it, the log-sum-exp. `indices` are the last four of `INPUTS`."""
    if (dtype := library.autocast_dtype(query)) is not None:
        query, key, value = library.cast(query, dtype), library.cast(key, dtype), library.cast(value, dtype)
    if mask is not None and library.dtype_name(mask.dtype) in FLOATS:
        mask = library.cast(mask, library.dtype_name(query.dtype))
    if options.scale is not None and type(options.scale) is not float:
        if library.needs_gradient([options.scale]):
            raise NotImplementedError("the scale has no gradient: multiply the queries by it instead")
        options = options._replace(scale=float(options.scale))
    if mask is None and sinks is None and slopes is None and options.dropout is None and not indices:
        return library.run(FORWARD, (query, key, value), options)
    seed = None
    if options.dropout is not None:
        if not 0 < options.dropout <= 1:
            raise ValueError(f"`dropout_p` must be from 0 to 1, not {options.dropout}")
        if options.dropout == 1:
            output, lse = attend(
                library, query, key, value, options._replace(dropout=None), mask, sinks, slopes, indices
            )
            return output * 0, lse
        seed = library.seed(query)
    return library.run(FORWARD, (query, key, value, mask, sinks, slopes, seed, *indices), options)
