"""Attention with PyTorch's signature."""

import math
from typing import Any, Literal

from ._arrays import library_of
from ._attention import TENSORS, Options, attend
from ._kernel import Array
from ._launch import Library


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """`torch.nn.functional.scaled_dot_product_attention`, over `(..., heads, tokens, dim)`.

    With `is_causal`, query `i` sees keys 0 to `i`. A query that sees no key gets zeros.
    """
    options = Options(scale, None, 0 if is_causal else None, True, None, dropout_p or None, None, True)
    output: Array = _attend(query, key, value, attn_mask, options, enable_gqa)
    return output


def quantized_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: Literal["int8", "int4"] = "int8",
) -> Array:
    """`scaled_dot_product_attention` with the queries and keys rounded to integers, and straight-through gradients.

    Their dimension must be a multiple of 16.
    """
    if precision not in ("int8", "int4"):
        raise ValueError(f'`precision` must be "int8" or "int4", not {precision!r}')
    options = Options(scale, None, 0 if is_causal else None, True, None, dropout_p or None, precision, True)
    output: Array = _attend(query, key, value, attn_mask, options, enable_gqa)
    return output


def _attend(query: Any, key: Any, value: Any, mask: Any, options: Options, enable_gqa: bool) -> Any:
    library = library_of(query, "query")
    queries, keys, values = query.shape, key.shape, value.shape
    if (
        len(queries) == len(keys) == len(values) == 4
        and queries[0] == keys[0] == values[0]
        and keys[1] == values[1]
        and (enable_gqa or keys[1] == queries[1])
    ):
        return attend(library, query, key, value, options, mask)[0]

    tensors, least = [query, key, value], 3 if enable_gqa else 2
    for name, tensor in zip(TENSORS, tensors, strict=True):
        if tensor.ndim < least:
            raise ValueError(f"`{name}` must have at least {least} dimensions, but its shape is {tuple(tensor.shape)}")
    rank = max(len(queries), len(keys), len(values))
    if mask is not None and mask.ndim > rank:
        raise ValueError(f"`attn_mask` has {mask.ndim} dimensions, and the scores only {rank}")
    if rank > 3 or enable_gqa:
        return _attend_folded(library, tensors, mask, options, enable_gqa)
    # A lone leading axis becomes the batch, which may be far longer than the heads.
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    return _attend_folded(library, [tensor[..., None, :, :] for tensor in tensors], mask, options, False)[..., 0, :, :]


def _attend_folded(library: Library, tensors: list[Any], mask: Any, options: Options, enable_gqa: bool) -> Any:
    """Broadcasts the axes before the heads and makes one of them, which copies only what no stride can describe."""
    tensors = [tensor if tensor.ndim > 2 else tensor[None] for tensor in tensors]
    own_axes = 3 if enable_gqa else 2
    leading = _broadcast([tuple(tensor.shape[:-own_axes]) for tensor in tensors])
    batch, heads = (leading, tensors[0].shape[-3]) if enable_gqa else (leading[:-1], leading[-1])
    kv_heads = tensors[1].shape[-3] if tensors[1].shape[-3] == tensors[2].shape[-3] else heads

    def fold(name: str, tensor: Any, wanted_heads: int) -> Any:
        own_heads, tokens, dim = tensor.shape[-3:]
        if own_heads != wanted_heads and (own_heads == 0 or wanted_heads % own_heads != 0):
            raise ValueError(f"the {wanted_heads} heads of `query` do not divide among the {own_heads} of `{name}`")
        repeats = 1 if own_heads == wanted_heads else wanted_heads // own_heads
        repeated = library.functions.broadcast_to(tensor[..., None, :, :], (*batch, own_heads, repeats, tokens, dim))
        return repeated.reshape(math.prod(batch), wanted_heads, tokens, dim)

    query, key, value = (fold(*each) for each in zip(TENSORS, tensors, (heads, kv_heads, kv_heads), strict=True))
    if mask is not None and mask.ndim > 3:
        if _broadcast([batch, tuple(mask.shape[:-3])]) != batch:
            raise ValueError(f"`attn_mask` has the shape {tuple(mask.shape)}, and the batch only {batch}")
        scores = tuple(mask.shape[-3:])
        mask = library.functions.broadcast_to(mask, batch + scores).reshape(math.prod(batch), *scores)
    output = attend(library, query, key, value, options, mask)[0]
    return output.reshape(*batch, *output.shape[1:])


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != result[axis]:
                raise ValueError(
                    f"the leading dimensions {shapes} do not broadcast; fewer heads of keys need `enable_gqa=True`"
                )
    return tuple(result)
