"""Attention, a 4-bit layer and a 4-bit KV cache on NumPy arrays. It needs no PyTorch."""

import flashweld
import numpy as np

rng = np.random.default_rng(0)
weight = rng.standard_normal((3 * 256, 256), np.float32) / 16
x = rng.standard_normal((1, 200, 256), np.float32)

qkv = flashweld.QuantizedLinear(weight, weight_type="q4_k")(x).reshape(1, 200, 3, 4, 64)
q, k, v = qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
exact = flashweld.flash_attn_func(q, k, v, causal=True)

cache = flashweld.KVCache(layers=1, heads=4, head_dim=64, context=256, format="tq4")
cache.begin([cache.open()], 200)
error = np.linalg.norm(cache.attend(0, q, k, v) - exact) / np.linalg.norm(exact)
print(f"attention over a 4-bit cache is within {error:.1%} of the exact one")
assert error < 0.1
