"""The paged, compressed KV cache."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _arrays, _native, _numpy
from ._arrays import HAS_TORCH, library_of
from ._kernel import Array, Operand, expect, expect_floats
from ._launch import MOST_ALIGNMENT, Library, open_device

DECODE_TOKENS = 16
"""A step of up to this many tokens a sequence may have several sequences, and can be captured."""
PAGE_TOKENS = 64

_serials = itertools.count()
_caches: "weakref.WeakValueDictionary[int, KVCache]" = weakref.WeakValueDictionary()


class KVCache:
    """The keys and values of several sequences in every layer, as 16-bit floats or as TurboQuant codes.

    Tokens come in steps: `begin` finds them room, and then each layer calls `attend`. Calls go to the current stream.

    `format` is f16, bf16, tq3, tq4, tq5, tq6 or tq8, or the keys' and the values' with a comma between. `context` is
    the most tokens of a sequence, and `capacity` those of all of them, by default `sequences * context`. `window` is
    the most keys that a query sees, for all the layers or for each.
    """

    def __init__(
        self,
        *,
        layers: int,
        heads: int,
        head_dim: int,
        context: int,
        kv_heads: int | None = None,
        format: str = "f16",
        sequences: int = 1,
        capacity: int | None = None,
        window: int | Sequence[int | None] | None = None,
        chunk_tokens: int = 2048,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        device: Any = "cpu",
    ) -> None:
        windows = list(window) if isinstance(window, Sequence) else [window] * layers
        if len(windows) != layers:
            raise ValueError(f"`window` has {len(windows)} entries for {layers} layers")
        if capacity is None:
            capacity = sequences * -(-context // PAGE_TOKENS) * PAGE_TOKENS
        self.context, self.chunk_tokens = context, chunk_tokens
        self._heads = heads, heads if kv_heads is None else kv_heads, head_dim
        self._scoring = scale, softcap or None, sinks
        self._rows, self._scratch_bytes = (0, 0), 0

        self._library: Library = _arrays._torch if HAS_TORCH else _numpy
        self._like = _arrays.torch.empty(0, device=device) if HAS_TORCH else np.empty(0)
        self._device = str(self._like.device) if HAS_TORCH else "cpu"
        if not HAS_TORCH and str(device) != "cpu":
            raise ValueError(f"without PyTorch the device must be cpu, not {device}")
        opened = open_device(self._device, self._library.threads())
        self._cache = _native.Cache(opened, self._heads, format, windows, (sequences, context, chunk_tokens, capacity))
        if HAS_TORCH:
            serial = next(_serials)
            _caches[serial], self._state = self, _arrays.torch.tensor(serial, device="cpu")

    def open(self) -> _native.Sequence:
        """Adds an empty sequence."""
        return self._cache.open()

    def fork(self, parent: _native.Sequence) -> _native.Sequence:
        """Adds a sequence with the same tokens, which shares its pages."""
        return self._cache.fork(parent)

    def truncate(self, sequence: _native.Sequence, length: int) -> None:
        """Forgets all but the first `length` tokens. Going back by up to 64 is exact."""
        self._cache.truncate(sequence, length)

    def free(self, sequence: _native.Sequence) -> None:
        self._cache.free(sequence)

    def length(self, sequence: _native.Sequence) -> int:
        return self._cache.length(sequence)

    @property
    def capacity(self) -> int:
        return self._cache.sizes()[0]

    @property
    def nbytes(self) -> int:
        """The device memory of its pages and its scratch, which is not from PyTorch's allocator."""
        return sum(self._cache.sizes()[1:])

    def reserve(self, capacity: int) -> None:
        """Raises the capacity, between steps."""
        self._cache.reserve(self._stream(), capacity)

    def release_scratch(self) -> None:
        """Frees what prompts computed in, which is about one layer's 16-bit keys and values."""
        self._cache.release_scratch(self._stream())

    def prepare(self, sequences: int, tokens: int) -> None:
        """Allocates what steps of this shape need at any length. Nothing can be allocated once one is captured."""
        self._cache.prepare(self._stream(), (sequences, tokens, self.context, *self._scoring))

    def forget_graphs(self) -> None:
        """Promises that no CUDA graph which has used the cache is replayed again, so that its memory may move."""
        self._cache.set_pinned(False)

    def begin(self, sequences: Sequence[_native.Sequence], tokens: int | Sequence[int]) -> None:
        """Begins a step that appends `tokens` to each sequence: up to 16, or up to `chunk_tokens` to a single one.

        If the numbers differ, `attend` takes rows for the largest, and those past a sequence's own are padding. A step
        that does not fit raises `CacheFullError`, and changes nothing.
        """
        counts = list(tokens) if isinstance(tokens, Sequence) else [tokens] * len(sequences)
        if len(counts) != len(sequences) or min(counts, default=0) < 1:
            raise ValueError(f"`tokens` must be positive for each of one or more sequences, not {tokens}")
        rows, longest = (len(sequences), max(counts)), self.context
        if rows[1] > DECODE_TOKENS:
            longest = min(longest, self.length(sequences[0]) + rows[1])
        appended = list(zip(sequences, counts, strict=True))
        self._scratch_bytes = self._cache.begin(self._stream(), (*rows, longest, *self._scoring), appended)
        self._rows = rows

    def attend(self, layer: int, query: Array, key: Array, value: Array, sinks: Array | None = None) -> Array:
        """Stores the step's keys and values, and attends from each new token to its sequence up to itself.

        Arrays are `(sequences, tokens, heads, head_dim)`. There is no gradient.
        """
        library = library_of(query, "query")
        if library.needs_gradient((query, key, value, sinks)):
            raise NotImplementedError("a KVCache has no gradient: use it under `torch.no_grad()`")
        for name, array in [("query", query), ("key", key), ("value", value)]:
            expect_floats(name, library.dtype_name(array.dtype))
        floats = [None if array is None else library.cast(array, "float32") for array in (query, key, value, sinks)]
        if library is not _numpy and _arrays._torch.is_watched():
            output = _arrays.torch.ops.flashweld.cache_attend(self._state, layer, *floats)
        else:
            output = self._attend(library, layer, floats)
        result: Array = library.cast(output, library.autocast_dtype(query) or library.dtype_name(query.dtype))
        return result

    def _stream(self) -> int:
        _, stream, zeros = self._library.queue(self._like)
        if zeros is not None:
            raise RuntimeError("of a KVCache's methods, only `attend` can be captured in a CUDA graph")
        return stream

    def _attend(self, library: Library, layer: int, arrays: Sequence[Any]) -> Any:
        if self._rows == (0, 0):
            raise ValueError("no step has begun: call `begin` first")
        heads, kv_heads, dim = self._heads
        rows = [(*self._rows, count, dim) for count in (heads, kv_heads, kv_heads)]
        inputs = []
        for name, shape, array in zip(("query", "key", "value", "sinks"), (*rows, [heads]), arrays, strict=True):
            if array is not None and (layout := library_of(array, name).describe([array])[0][0]):
                sizes, strides, _, device, offset = layout
                if str(device) != self._device:
                    raise ValueError(f"`{name}` is on {device}, but the cache is on {self._device}")
                operand = Operand(tuple(sizes), tuple(strides), "float32")
                expect({name: operand}, name, "float32", shape)
                array = array if operand.is_dense() and offset % MOST_ALIGNMENT == 0 else library.copy(array)
            inputs.append(array)

        like, scratch_bytes = inputs[0], self._scratch_bytes
        output = library.allocate(like, Operand.dense(rows[0], "float32"))
        scratch = library.allocate(like, Operand.dense([max(scratch_bytes, 1)], "uint8"))
        _, stream, zeros = library.queue(like)
        if zeros is not None:
            if self._rows[1] > DECODE_TOKENS:
                raise RuntimeError(f"a step of more than {DECODE_TOKENS} tokens cannot be captured in a CUDA graph")
            self._cache.set_pinned(True)
        queue = stream, None if zeros is None else library.address(zeros), library.address(scratch)
        memories = [(0, 0) if array is None else (library.address(array), array.nbytes) for array in (*inputs, output)]
        self._cache.attend(queue, scratch_bytes, layer, memories)
        return output


if HAS_TORCH:
    # `state` names the cache. Since the op claims to change it, a compiler keeps its calls in order.
    _op = _arrays.torch.library.custom_op(
        "flashweld::cache_attend",
        lambda state, layer, *arrays: _caches[int(state)]._attend(_arrays._torch, layer, arrays),
        mutates_args=["state"],
        schema="(Tensor(a!) state, SymInt layer, Tensor query, Tensor key, Tensor value, Tensor? sinks) -> Tensor",
    )
    _op.register_fake(lambda state, layer, query, key, value, sinks: query.new_empty(query.shape))
