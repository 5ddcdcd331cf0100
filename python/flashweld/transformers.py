"""Importing this gives transformers `attn_implementation="flashweld"`."""

import functools
import math
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask
from transformers.utils import generic

from . import _torch
from ._attention import Options, attend
from ._transformers_cache import NAME, CompressedCache, layer_of

__all__ = ["CompressedCache"]

_REFUSED = {
    "sinks": "the kernels have one sink for each head, and not for each token",
    "block_indices": "the kernels cannot select blocks of keys",
}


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
    for name, reason in _REFUSED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f"this model's `{name}` are not supported: {reason}")
    # A model that has put its selection into the mask gives that as floats.
    if others.get("indices") is not None and (attention_mask is None or attention_mask.dtype == torch.bool):
        raise NotImplementedError("this model's `indices` are not supported: the kernels cannot select keys")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    sinks = None if s_aux is None else s_aux.float()
    if not torch.compiler.is_compiling() and (layer := layer_of(key)):
        if dropout or position_bias is not None or not is_causal:
            raise NotImplementedError("CompressedCache needs causal attention with no dropout and no position bias")
        return layer.attend(query, key, value, attention_mask, sliding_window, scaling, softcap, sinks), None

    if query.shape[0] == 1 and key.shape[0] != 1:
        query = query.expand(key.shape[0], -1, -1, -1)
    # A mask is left out only where one query sees every key, or the first query is at the first key.
    after = 0 if is_causal and attention_mask is None and query.shape[2] > 1 else None
    mask = attention_mask
    if position_bias is not None and mask is not None:
        mask = position_bias.where(mask, -math.inf) if mask.dtype == torch.bool else position_bias + mask
    elif position_bias is not None:
        mask = position_bias
    options = Options(scaling, None, after, True, softcap or None, dropout or None, None, True)
    return attend(_torch, query, key, value, options, mask, sinks)[0].transpose(1, 2).contiguous(), None


def _mask(*arguments: Any, **keywords: Any) -> Any:
    # Layers that share keys get only the last queries, and their model knows that this needs a mask only for "sdpa".
    if getattr(keywords.get("config"), "num_kv_shared_layers", 0):
        keywords["allow_is_causal_skip"] = False
    return sdpa_mask(*arguments, **keywords)


def _refuse_other_models() -> None:
    """transformers lets any model take a registered name. One with attention of its own would misread our masks."""
    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def choose(model: PreTrainedModel, requested_attention: str | None, *arguments: Any, **keywords: Any) -> str:
        if requested_attention == NAME:
            refusal = f'{type(model).__name__} cannot take attn_implementation="{NAME}"'
            if not (model._supports_attention_backend or model._can_set_attn_implementation()):
                raise ValueError(f"{refusal}: it does not call transformers' attention interface")
            if not (model._supports_sdpa or model._supports_flash_attn):
                raise ValueError(f"{refusal}: it has neither `_supports_sdpa` nor `_supports_flash_attn`")
        return original(model, requested_attention, *arguments, **keywords)

    PreTrainedModel.get_correct_attn_implementation = choose  # type: ignore[method-assign, assignment]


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
_refuse_other_models()
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
