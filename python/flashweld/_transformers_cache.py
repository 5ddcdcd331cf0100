"""transformers' `Cache` over `KVCache`.

A layer's `update` stores nothing: it marks the new keys, and the attention function that gets them stores and attends
in one call. So the keys of earlier tokens are never expanded into tensors.
"""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from . import _native
from ._cache import DECODE_TOKENS, PAGE_TOKENS, KVCache

NAME = "flashweld"
_MARK = "_flashweld_layer"


def layer_of(key: torch.Tensor) -> "_Layer | None":
    layer: _Layer | None = vars(key).get(_MARK)
    return layer


class _Padding:
    """Finds which new tokens are real. The layers of a step share a mask, so the device is waited for only once."""

    def __init__(self) -> None:
        self._known: dict[int | None, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def real_tokens(self, mask: torch.Tensor, seen: int, lengths: list[int], window: int | None) -> torch.Tensor:
        if (known := self._known.get(window)) and known[0] is mask and known[1] == seen:
            return known[2]
        tokens = mask.shape[-2]
        if mask.dtype != torch.bool or mask.shape != (len(lengths), 1, tokens, seen + tokens):
            raise NotImplementedError(f"CompressedCache cannot follow a {mask.dtype} mask of shape {tuple(mask.shape)}")
        is_real = mask[:, 0, :, seen:].diagonal(dim1=1, dim2=2).cpu()
        causal = (torch.tensor(lengths, device="cpu")[:, None] + is_real.cumsum(1)).clamp(max=window or seen + tokens)
        if (mask[:, 0].sum(-1).cpu() != causal)[is_real].any():
            raise NotImplementedError(
                "CompressedCache needs a causal mask, with padding and the model's window at most"
            )
        self._known[window] = mask, seen, is_real
        return is_real


class _Layer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, format: str, context: int, padding: _Padding) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.format, self.context, self.padding = format, context, padding
        self.reset()

    def reset(self) -> None:
        self.cache: KVCache | None = None
        self.sequences: list[_native.Sequence] = []
        # These count padding, as transformers does, and the cache does not.
        self.seen = self.last_padding = 0
        self.is_awaited = self.is_initialized = False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The cache is made at the first attention call, which knows the queries' heads."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *arguments: Any, **keywords: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if torch.compiler.is_compiling():
            raise NotImplementedError("CompressedCache cannot be compiled")
        if self.is_awaited:
            raise RuntimeError(f"CompressedCache needs a model that hands its keys unchanged to {NAME}'s attention")
        self.is_awaited = True
        setattr(key_states, _MARK, self)
        return key_states, value_states

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        if not self.is_awaited:
            raise NotImplementedError("CompressedCache cannot serve a model that attends twice to one layer's keys")
        self.is_awaited = False
        tensors = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        batch, tokens, heads, dim = tensors[0].shape
        if self.cache is None:
            # Reordering beams holds each sequence twice for a moment.
            shape = {"heads": heads, "kv_heads": key.shape[1], "head_dim": dim, "sequences": 2 * batch}
            self.cache = KVCache(
                layers=1,
                context=self.context,
                capacity=batch * (tokens + PAGE_TOKENS),
                format=self.format,
                window=window,
                scale=scale,
                softcap=softcap,
                sinks=sinks is not None,
                device=query.device,
                **shape,
            )
            self.sequences, self.is_initialized = [self.cache.open() for _ in range(batch)], True
        cache = self.cache
        if batch != len(self.sequences):
            raise ValueError(f"the cache holds {len(self.sequences)} sequences, and was given {batch}")

        is_real = None
        if mask is not None:
            is_real = self.padding.real_tokens(mask, self.seen, list(map(cache.length, self.sequences)), window)
            is_real = None if is_real.all() else is_real
        if is_real is None and tokens <= DECODE_TOKENS:
            output = _step(cache, self.sequences, tensors, sinks)
        else:
            output = query.new_zeros(tensors[0].shape)
            for index, sequence in enumerate(self.sequences):
                rows = torch.arange(tokens, device="cpu") if is_real is None else is_real[index].nonzero()[:, 0]
                for chunk in torch.split(rows.to(query.device), cache.chunk_tokens) if len(rows) else ():
                    own = [tensor[index, chunk][None] for tensor in tensors]
                    output[index, chunk] = _step(cache, [sequence], own, sinks)[0].to(output.dtype)
            cache.release_scratch()
        if is_real is not None:
            self.last_padding = self.seen + int((~is_real).any(0).nonzero().max()) + 1
        self.seen += tokens
        return output

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if not self.last_padding - self.seen <= tokens_to_remove <= 0:
            raise ValueError(f"`crop` takes 0 to {self.last_padding - self.seen} here, not {tokens_to_remove}")
        if cache := self.cache:
            for sequence in self.sequences:
                cache.truncate(sequence, cache.length(sequence) + tokens_to_remove)
        self.seen += tokens_to_remove

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if cache := self.cache:
            old, self.sequences = self.sequences, [cache.fork(self.sequences[index]) for index in beam_idx.tolist()]
            for sequence in old:
                cache.free(sequence)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(torch.arange(len(self.sequences), device=indices.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.cache and repeats != 1:
            raise NotImplementedError("a CompressedCache that holds tokens cannot take more sequences")


def _step(cache: KVCache, sequences: list[_native.Sequence], tensors: list[Any], sinks: Any) -> torch.Tensor:
    query, key, value = tensors
    while True:
        try:
            cache.begin(sequences, query.shape[1])
        except _native.CacheFullError:
            cache.reserve(cache.capacity * 5 // 4 + len(sequences) * query.shape[1])
        else:
            output: torch.Tensor = cache.attend(0, query, key, value, sinks)
            return output


class CompressedCache(Cache):
    """A KV cache in TurboQuant codes, for `generate(cache=...)`, once `past_key_values`. It grows as it fills.

    `config` is that of a model with `attn_implementation="flashweld"`, and `format` is as for `flashweld.KVCache`.
    `context` is the most tokens of a sequence, by default the model's `max_position_embeddings`.
    """

    def __init__(self, config: Any, format: str = "tq4", *, context: int | None = None) -> None:
        if config.is_encoder_decoder:
            raise NotImplementedError("CompressedCache is for decoder-only models")
        config = config.get_text_config(decoder=True)
        if config._attn_implementation != NAME:
            raise ValueError(f'CompressedCache needs attn_implementation="{NAME}", not {config._attn_implementation!r}')
        context, padding = context or config.max_position_embeddings, _Padding()
        super().__init__(layers=[_Layer(format, context, padding) for _ in range(config.num_hidden_layers)])

    @property
    def nbytes(self) -> int:
        """The device memory that it holds."""
        return sum(layer.cache.nbytes for layer in self.layers if isinstance(layer, _Layer) and layer.cache)
