"""Fused, quantized transformer kernels for PyTorch and NumPy, on NVIDIA GPUs and on the CPU.

`flashweld.transformers` and `flashweld.distributed` are imported on their own.
"""

from ._cache import KVCache
from ._flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._linear import FusedGateUp, FusedQKV, QuantizedLinear
from ._merge import merge_attention
from ._model import Answer, Model
from ._native import VERSION, CacheFullError, Sequence
from ._sdpa import quantized_attention, scaled_dot_product_attention

__version__ = VERSION
__all__ = [
    "Answer",
    "CacheFullError",
    "FusedGateUp",
    "FusedQKV",
    "KVCache",
    "Model",
    "QuantizedLinear",
    "Sequence",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "merge_attention",
    "quantized_attention",
    "scaled_dot_product_attention",
]
