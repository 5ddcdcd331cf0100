"""Importing this gives transformers `attn_implementation="flashweld"`."""

import functools
import math
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.utils import generic

from . import _torch
from ._attention import Options, attend
from ._transformers_cache import NAME, CompressedCache, layer_awaiting

__all__ = ["CompressedCache"]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes the masks that transformers makes for `sdpa`, which hold any padding, packing and window."""
    if others.get("output_attentions"):
        raise NotImplementedError("`output_attentions` is not supported: no kernel writes probabilities")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    sinks = None if s_aux is None else s_aux.float()
    if not torch.compiler.is_compiling() and (layer := layer_awaiting(key)):
        if dropout or position_bias is not None or not is_causal:
            raise NotImplementedError("CompressedCache needs causal attention with no dropout and no position bias")
        return layer.attend(query, key, value, attention_mask, sliding_window, scaling, softcap, sinks), None

    # A mask is left out only where one query sees every key, or the first query is at the first key.
    after = 0 if is_causal and attention_mask is None and query.shape[2] > 1 else None
    mask = attention_mask
    if position_bias is not None and mask is not None:
        mask = position_bias.where(mask, -math.inf) if mask.dtype == torch.bool else position_bias + mask
    elif position_bias is not None:
        mask = position_bias
    options = Options(scaling, None, after, True, softcap or None, dropout or None, None, True)
    return attend(_torch, query, key, value, options, mask, sinks)[0].transpose(1, 2).contiguous(), None


def _tell_apart_from_flash_attn() -> None:
    """transformers takes any name with "flash" in it for flash-attn, tries to import that, and withholds masks."""
    original = generic.is_flash_attention_requested

    @functools.wraps(original)
    def is_requested(config: Any = None, requested_attention_implementation: Any = None, version: Any = None) -> bool:
        name = requested_attention_implementation if config is None else config._attn_implementation
        return name != NAME and original(config, requested_attention_implementation, version)

    for name, module in list(sys.modules.items()):
        if name.startswith("transformers") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, is_requested)


_tell_apart_from_flash_attn()
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
