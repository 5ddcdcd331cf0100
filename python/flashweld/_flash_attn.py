"""Attention with the signatures of flash-attn 2, over `(batch, tokens, heads, dim)`.

With `causal` or a window, the last query is at the last key.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import library_of
from ._attention import Options, attend
from ._kernel import Array, Operand
from ._launch import Library


def _options(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, dropout: float, with_lse: bool
) -> Options:
    if with_lse and dropout:
        raise NotImplementedError("`return_attn_probs` with dropout is not supported: no kernel writes probabilities")
    left, right = window
    before, after = left if left >= 0 else None, 0 if causal else right if right >= 0 else None
    return Options(scale, before, after, False, softcap or None, dropout or None, None, False, with_lse)


def _attend(
    library: Library,
    tensors: Sequence[Any],
    options: Options,
    slopes: Any,
    mask: Any = None,
    lengths: Any = None,
    table: Any = None,
) -> Sequence[Any]:
    """The kernels have one slope for each head, so slopes that differ between sequences take a call for each."""
    q, k, v = tensors
    if slopes is None or slopes.ndim != 2:
        indices = () if lengths is None else (None, None, lengths, table)
        return attend(library, q, k, v, options, mask, None, slopes, indices)
    batch = q.shape[0]
    if slopes.shape[0] != batch or batch == 0 or (table is None and (k.shape[0] != batch or v.shape[0] != batch)):
        raise ValueError(f"`alibi_slopes` is for {slopes.shape[0]} sequences, `q` {batch} and `k` {k.shape[0]}")
    parts = []
    for index in range(batch):
        own = [None if array is None else array[index : index + 1] for array in (q, k, v, mask, lengths, table)]
        parts.append(_attend(library, own[:3] if table is None else [own[0], k, v], options, slopes[index], *own[3:]))
    join = library.functions.concatenate
    return join([part[0] for part in parts]), join([part[1] for part in parts]) if options.log_sum_exp else None


def _check_within(library: Library, name: str, array: Any, most: int, of: str) -> None:
    values = library.readable(array)
    if values is not None and values.size and not 0 <= values.min() <= values.max() <= most:
        raise ValueError(f"`{name}` ranges from {values.min()} to {values.max()}, but {of} allows 0 to {most}")


def _check_offsets(library: Library, side: str, offsets: Any, longest: int, tokens: int | None) -> None:
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"`cu_seqlens_{side}` must have the shape (batch + 1,), not {tuple(offsets.shape)}")
    if tokens is not None:
        _check_within(library, f"cu_seqlens_{side}", offsets, tokens, f"`{side}`")
    if (values := library.readable(offsets)) is not None:
        lengths = np.diff(values)
        if (lengths < 0).any():
            raise ValueError(f"`cu_seqlens_{side}` falls after entry {np.argmax(lengths < 0)}")
        if (lengths > int(longest)).any():
            raise ValueError(f"`max_seqlen_{side}` is {longest}, but a sequence has {lengths.max()} tokens")


def _check_table(library: Library, table: Any, lengths: Any, pool: Any) -> None:
    if table.ndim != 2 or table.shape[0] != lengths.shape[0]:
        raise ValueError(f"`block_table` must have the shape ({lengths.shape[0]}, pages), not {tuple(table.shape)}")
    if (values := library.readable(lengths)) is not None:
        is_used = np.arange(table.shape[1]) * pool.shape[1] < values[:, None]
        if (values > table.shape[1] * pool.shape[1]).any():
            raise ValueError(f"`block_table` has too few pages for a sequence of {values.max()} keys")
        _check_within(library, "block_table", table[is_used], pool.shape[0] - 1, "the pool of keys")


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over sequences of equal length. Gradients are the same on every run, whatever `deterministic` is.

    With `return_attn_probs` it returns the output, the `(batch, heads, tokens)` log-sum-exp, and `None`.
    """
    options = _options(softmax_scale, causal, window_size, softcap, dropout_p, return_attn_probs)
    output, lse = _attend(library_of(q, "q"), (q, k, v), options, alibi_slopes)
    return (output, lse, None) if return_attn_probs else output


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
) -> Any:
    """Attention over sequences that lie end to end in `(tokens, heads, dim)`, with int32 offsets.

    With `block_table`, `k` and `v` are `(pages, page_tokens, heads, dim)`, and there is no gradient. A token that
    belongs to no sequence gets zeros. The log-sum-exp of `return_attn_probs` is `(heads, tokens)`.
    """
    library = library_of(q, "q")
    options = _options(softmax_scale, causal, window_size, softcap, dropout_p, return_attn_probs)
    if alibi_slopes is not None and alibi_slopes.ndim == 2:
        raise NotImplementedError("`alibi_slopes` for each packed sequence is not supported: give one for each head")
    _check_offsets(library, "q", cu_seqlens_q, max_seqlen_q, q.shape[0])
    _check_offsets(library, "k", cu_seqlens_k, max_seqlen_k, k.shape[0] if block_table is None else None)
    indices: list[Any] = [cu_seqlens_q, cu_seqlens_k, None, None]
    if block_table is not None:
        indices[1:] = None, cu_seqlens_k[1:] - cu_seqlens_k[:-1], block_table
        _check_table(library, block_table, indices[2], k)
    output, lse = attend(library, q, k, v, options, None, None, alibi_slopes, indices)
    return (output, lse, None) if return_attn_probs else output


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: int | Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends over what they then hold.

    The caches are `(batch, slots, heads, dim)`, or pages of any size with `block_table`.
    """
    library = library_of(q, "q")
    options = _options(softmax_scale, causal, window_size, softcap, 0.0, return_softmax_lse)
    if num_splits != 0:
        raise NotImplementedError("`num_splits` must be 0: the plan chooses the splits")
    for name, array in [("q", q), ("k_cache", k_cache), ("v_cache", v_cache)]:
        if array.ndim != 4:
            raise ValueError(f"`{name}` must have 4 dimensions, but its shape is {tuple(array.shape)}")
    _require_with("v", v, k=k)
    _require_with("k", k, v=v, rotary_cos=rotary_cos)
    _require_with("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    _require_with("rotary_cos", rotary_cos, rotary_sin=rotary_sin)
    _require_with("cache_seqlens", cache_seqlens, k=k)
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("`cache_batch_idx` cannot be given with `block_table`")

    batch, added = q.shape[0], 0 if k is None else k.shape[1]
    slots = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    starts: Any = slots if cache_seqlens is None else cache_seqlens
    if isinstance(starts, int):
        starts = library.allocate(q, Operand((batch,), (1,), "int32"), starts)
    vectors = {"cache_seqlens": starts, "cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad}
    for name, array in vectors.items():
        if array is not None and (tuple(array.shape) != (batch,) or library.dtype_name(array.dtype) != "int32"):
            raise ValueError(f"`{name}` must be int32 of the shape ({batch},), not {array.dtype} {tuple(array.shape)}")
    _check_within(library, "cache_seqlens", starts, slots - added, f"a cache of {slots} slots with {added} new keys")
    lengths, table = starts + added if added else starts, block_table
    if block_table is not None:
        _check_table(library, block_table, lengths, k_cache)
    elif cache_batch_idx is not None:
        _check_within(library, "cache_batch_idx", cache_batch_idx, k_cache.shape[0] - 1, "`k_cache`")
        table = cache_batch_idx[:, None]
    elif k_cache.shape[0] != batch or v_cache.shape[0] != batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if k is not None:
        positions = starts[:, None] + library.arange(q, added)
        if rotary_cos is not None:
            # Queries that are neither causal nor local all sit at the first new key.
            moving = options.before is not None or options.after is not None
            rotary = rotary_cos, rotary_sin, rotary_interleaved
            q = _rotate(library, q, starts[:, None] + library.arange(q, q.shape[1] if moving else 1), *rotary)
            k = _rotate(library, k, positions, *rotary)
        _append(library, {"k": (k, k_cache), "v": (v, v_cache)}, positions, table)
    mask = None if cache_leftpad is None else (library.arange(q, slots) >= cache_leftpad[:, None])[:, None, None]
    output, lse = _attend(library, (q, k_cache, v_cache), options, alibi_slopes, mask, lengths, table)
    return (output, lse) if return_softmax_lse else output


def _require_with(name: str, value: Any, **others: Any) -> None:
    for other, given in others.items():
        if value is None and given is not None:
            raise ValueError(f"`{other}` needs `{name}`")


def _rotate(library: Library, rows: Any, positions: Any, cos: Any, sin: Any, interleaved: bool) -> Any:
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > rows.shape[-1]:
        shapes = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"`rotary_cos` and `rotary_sin` must be (positions, at most half a head), not {shapes}")
    _check_within(library, "cache_seqlens", positions, cos.shape[0] - 1, "with the new tokens `rotary_cos`")
    pairs, rotated = cos.shape[1], library.copy(rows)
    cos, sin = (library.cast(table[positions][:, :, None], "float32") for table in (cos, sin))
    firsts, seconds = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(0, pairs), slice(pairs, 2 * pairs))
    )
    rotated[..., firsts] = rows[..., firsts] * cos - rows[..., seconds] * sin
    rotated[..., seconds] = rows[..., firsts] * sin + rows[..., seconds] * cos
    return rotated


def _append(library: Library, sides: dict[str, tuple[Any, Any]], positions: Any, table: Any) -> None:
    """The library's own indexing checks the bounds, on a GPU by an assertion."""
    batch, added = positions.shape
    for name, (new, cache) in sides.items():
        shape = (batch, added, *cache.shape[2:])
        if tuple(new.shape) != shape or new.dtype != cache.dtype:
            raise ValueError(f"`{name}` must be {cache.dtype} of the shape {shape}, not {new.dtype} {tuple(new.shape)}")
    pages, page_tokens = sides["k"][1].shape[:2]
    rows, slots = library.arange(positions, batch)[:, None], positions
    if table is not None:
        rows, slots = table[rows, positions // page_tokens], positions % page_tokens
    # A negative index would count from the end, and overwrite another sequence's keys.
    rows = library.functions.where((rows < 0) | (positions < 0), pages, rows)
    for new, cache in sides.values():
        cache[rows, slots] = new
