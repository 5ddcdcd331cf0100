"""Plain attention in f64, and how close a result must be."""

import torch

# The rounding of the result, and of the probabilities on a GPU, is under one epsilon each.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2 * 2**-10, torch.bfloat16: 2 * 2**-7}


def assert_close(found, exact, dtype=None, tolerance=None, floor=0):
    """Bounds both the worst element and the norm of the error. `floor` is the least scale, for results that cancel."""
    tolerance = tolerance or TOLERANCES[dtype or found.dtype]
    assert found.shape == exact.shape
    if exact.numel():
        error, exact = found.detach().double().cpu() - exact.detach().double().cpu(), exact.detach().double().cpu()
        assert error.abs().max() <= 2 * tolerance * exact.abs().max().clamp(min=floor)
        assert error.square().mean().sqrt() <= tolerance * exact.square().mean().sqrt().clamp(min=floor)


def assert_same_gradients(outputs, exact_outputs, inputs, dtype):
    upstream = [torch.randn_like(output) for output in outputs]
    found = torch.autograd.grad(outputs, inputs, upstream)
    exact = torch.autograd.grad(exact_outputs, inputs, [each.double() for each in upstream])
    # Against one key the scores have no gradient: it is a difference of two terms as large as the values' gradient.
    largest = max(each.abs().max().item() for each in exact)
    for one, other in zip(found, exact, strict=True):
        assert one.dtype == other.dtype
        assert_close(one, other, dtype, floor=largest if other.abs().max().item() < 1e-9 else 0)


def attention(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """The output and the log-sum-exp of `(batch, tokens, heads, dim)` tensors, with the last query at the last key."""
    k, v = (tensor.double().repeat_interleave(q.shape[2] // tensor.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    queries, keys = (torch.arange(tensor.shape[1], device=q.device) for tensor in (q, k))
    ahead = keys - queries[:, None] - (len(keys) - len(queries))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    before, after = window_size[0], 0 if causal else window_size[1]
    hidden = (ahead < -before) & (before >= 0) | (ahead > after) & (after >= 0)
    blind = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~blind, -torch.inf)
    output = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1) * ~blind, v)
    return output, scores.logsumexp(-1).masked_fill(blind[:, 0], -torch.inf)


def random(shapes, device, dtype=torch.float32, requires_grad=False):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=requires_grad) for shape in shapes]


def usual_dtype(device):
    """The type that takes a device's main kernels."""
    return torch.float16 if device == "cuda" else torch.float32
