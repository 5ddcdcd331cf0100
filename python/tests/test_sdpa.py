from random import Random

import flashweld
import pytest
import torch
import torch.nn.functional as F
from flashweld import _torch, scaled_dot_product_attention
from reference import assert_close, assert_same_gradients, random, usual_dtype
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("poisoned")


def exact(query, key, value, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query.double(), key.double(), value.double(), attn_mask, **options)


def view(rng, shape, device, dtype):
    """Random values of this shape, in memory that is laid out in one of the ways that users have."""
    kind = rng.choice(["contiguous", "transposed", "sliced", "offset", "stepped", "columns", "expanded"])
    *leading, tokens, dim = shape

    def make(*sizes):
        return torch.randn(sizes, device=device, dtype=dtype)

    if kind == "transposed" and leading:
        return make(*leading[:-1], tokens, leading[-1], dim).transpose(-2, -3)
    if kind == "sliced":
        return make(*leading, 2 * tokens + 3, 3 * dim)[..., 3::2, dim : 2 * dim]
    if kind == "offset":
        return make(*leading, tokens, dim + 1)[..., 1:]
    if kind == "stepped":
        return make(*leading, tokens, 2 * dim)[..., ::2]
    if kind == "columns":
        return make(*leading, dim, tokens).mT
    if kind == "expanded" and leading:
        return make(1, *shape[1:]).expand(shape)
    return make(*shape)


@pytest.mark.parametrize("seed", range(48))
def test_outputs_and_gradients_are_pytorch_s(device, seed):
    rng = Random(seed)
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    dim, value_dim = rng.choice([(64, 64), (64, 64), (128, 128), (40, 24), (7, 9)])
    queries, keys = (rng.choice([1, rng.randint(2, 20), rng.randint(60, 200)]) for _ in range(2))
    leading = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
    shared = [rng.choice([size, size, size, 1]) for size in leading]
    options = {"scale": rng.choice([None, 0.05, -0.1]), "enable_gqa": bool(leading) and rng.random() < 0.4}
    if options["enable_gqa"]:
        leading[-1] *= rng.randint(1, 4)
    shapes = (*leading, queries, dim), (*shared, keys, dim), (*shared, keys, value_dim)
    inputs = [view(rng, shape, device, dtype).requires_grad_() for shape in shapes]
    kind, mask = rng.choice([None, "causal", "boolean", "bias"]), None
    if kind in ("boolean", "bias"):
        axes = [rng.choice([size, size, 1]) for size in (*leading, queries, keys)][rng.randint(0, len(leading)) :]
        mask = view(rng, axes, device, dtype)
        mask = mask > -0.7 if kind == "boolean" else mask.requires_grad_()
    options |= {"attn_mask": mask, "is_causal": kind == "causal"}

    found, expected = scaled_dot_product_attention(*inputs, **options), exact(*inputs, **options)
    assert found.dtype == dtype
    assert_close(found, expected)
    with torch.no_grad():
        assert_close(scaled_dot_product_attention(*inputs, **options), expected)
    assert_same_gradients([found], [expected], inputs + [mask] * (kind == "bias"), dtype)


def test_is_causal_puts_the_first_query_at_the_first_key(device):
    query, key = torch.zeros(2, 8, device=device), torch.zeros(4, 8, device=device)
    value = torch.arange(4.0, device=device)[:, None].expand(4, 8)
    assert scaled_dot_product_attention(query, key, value, is_causal=True)[:, 0].tolist() == [0, 0.5]
    four = [tensor[None, :, None] for tensor in (query, key, value)]
    assert flashweld.flash_attn_func(*four, causal=True)[0, :, 0, 0].tolist() == [1, 1.5]


def test_a_mask_of_the_least_finite_number_hides_keys(device):
    inputs = random([(1, 2, 9, 64)] * 3, device, torch.bfloat16, requires_grad=True)
    mask = torch.full((9, 9), torch.finfo(torch.bfloat16).min, device=device, dtype=torch.bfloat16).triu(1)
    found, expected = scaled_dot_product_attention(*inputs, mask), exact(*inputs, is_causal=True)
    assert_close(found, expected)
    assert_same_gradients([found], [expected], inputs, torch.bfloat16)


def test_a_scale_in_a_tensor_is_read_at_each_call():
    inputs, scale = random([(1, 2, 9, 8)] * 3, "cpu"), torch.tensor(0.0)
    for value in (1.0, 0.125):
        assert_close(scaled_dot_product_attention(*inputs, scale=scale.fill_(value)), exact(*inputs, scale=value))
    with pytest.raises(NotImplementedError, match="scale has no gradient"):
        scaled_dot_product_attention(*inputs, scale=scale.requires_grad_())
    with pytest.raises(TypeError, match="`soft_cap` must be a plain number"):
        flashweld.flash_attn_func(*inputs, softcap=torch.tensor(5.0))


def test_a_lazily_negated_mask_keeps_its_sign(device):
    inputs = random([(1, 2, 9, 8)] * 3, device)
    mask = torch.randn(9, 9, dtype=torch.complex64, device=device).conj().imag
    assert mask.is_neg()
    assert_close(scaled_dot_product_attention(*inputs, mask), exact(*inputs, mask))


def test_keys_and_values_may_have_different_groups(device):
    inputs = random([(2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)], device, requires_grad=True)
    found, expected = scaled_dot_product_attention(*inputs, enable_gqa=True), exact(*inputs, enable_gqa=True)
    assert_close(found, expected)
    assert_same_gradients([found], [expected], inputs, torch.float32)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4, 8), (2, 0, 3, 4, 8), (2, 2, 0, 4, 8), (2, 2, 3, 0, 8), (2, 2, 3, 4, 0)])
def test_empty_tensors_give_zeros(device, sizes):
    batch, heads, queries, keys, value_dim = sizes
    shapes = (batch, heads, queries, 8), (batch, heads, keys, 8), (batch, heads, keys, value_dim)
    inputs = random(shapes, device, requires_grad=True)
    found = scaled_dot_product_attention(*inputs)
    assert found.shape == (batch, heads, queries, value_dim) and not found.any()
    for gradient, shape in zip(torch.autograd.grad(found.sum(), inputs), shapes, strict=True):
        assert gradient.shape == shape and not gradient.any()


def test_views_of_a_fused_projection_are_not_copied(device, monkeypatch):
    monkeypatch.setattr(_torch, "copy", lambda tensor: pytest.fail("a tensor was copied"))
    fused = torch.randn(2, 9, 3, 4, 64, device=device, dtype=usual_dtype(device), requires_grad=True)
    inputs = [part.transpose(1, 2) for part in fused.unbind(2)]
    found = scaled_dot_product_attention(*inputs)
    assert found.transpose(1, 2).is_contiguous()
    assert_same_gradients([found], [exact(*inputs)], [fused], fused.dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("is_causal", [False, True])
def test_long_sequences_have_pytorch_s_gradients(is_causal):
    inputs = random([(2, 8, 4096, 128)] * 3, "cuda", torch.bfloat16, requires_grad=True)
    found, expected = (each(*inputs, is_causal=is_causal) for each in (scaled_dot_product_attention, exact))
    assert_close(found, expected)
    assert_same_gradients([found], [expected], inputs, torch.bfloat16)


def test_dropout_follows_the_generator_and_its_gradient_the_same_pattern(device):
    query, key = random([(2, 2, 64, 64)] * 2, device, requires_grad=True)
    value = torch.eye(64, device=device).expand(2, 2, 64, 64)

    def probabilities(seed):
        torch.manual_seed(seed)
        return scaled_dot_product_attention(query, key, value, dropout_p=0.25)

    found = probabilities(1)
    assert torch.equal(found, probabilities(1)) and not torch.equal(found, probabilities(2))
    assert (found == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    expected = exact(query, key, value) * (found != 0) / 0.75
    assert_close(found, expected)
    assert_same_gradients([found], [expected], [query, key], torch.float32)
    assert not scaled_dot_product_attention(query, key, value, dropout_p=1).any()


@pytest.mark.parametrize(("precision", "least_cosine"), [("int8", 0.9995), ("int4", 0.97)])
def test_quantized_attention_is_near_the_exact_one(device, precision, least_cosine):
    shapes = (2, 4, 150, 64), (2, 2, 150, 64), (2, 2, 150, 64)
    inputs = random(shapes, device, usual_dtype(device), requires_grad=True)
    found = flashweld.quantized_attention(*inputs, is_causal=True, enable_gqa=True, precision=precision)
    expected = exact(*inputs, is_causal=True, enable_gqa=True)
    assert not torch.equal(found, scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True))
    upstream = torch.randn_like(found)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, upstream.to(each))] for each in (found, expected))
    for one, other in zip(ours, theirs, strict=True):
        assert F.cosine_similarity(one.double().flatten(), other.double().flatten(), dim=0) > least_cosine


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query": torch.zeros(1, 4, 3, 8, dtype=torch.float64)}, TypeError, "`query` must be float32"),
        ({"key": torch.zeros(1, 4, 5, 8, dtype=torch.float16)}, TypeError, "`key` must be float32"),
        ({"key": torch.zeros(1, 4, 5, 9)}, ValueError, "`key` must have the shape"),
        ({"value": torch.zeros(1, 4, 6, 8)}, ValueError, "`value` must have the shape"),
        ({"key": torch.zeros(1, 2, 5, 8), "value": torch.zeros(1, 2, 5, 8)}, ValueError, "enable_gqa"),
        ({"query": torch.zeros(1, 6, 3, 8), "enable_gqa": True}, ValueError, "do not divide"),
        ({"query": torch.zeros(8)}, ValueError, "`query` must have at least 2"),
        ({"query": [1.0]}, TypeError, "`query` must be a PyTorch tensor"),
        ({"key": torch.zeros(1, 4, 5, 8).numpy()}, TypeError, "`key` must be a tensor"),
        ({"key": torch.zeros(1, 4, 5, 8, device="meta")}, ValueError, "`key` is on meta"),
        ({"value": torch.zeros(1, 4, 5, 513)}, ValueError, "512"),
        ({"attn_mask": torch.zeros(3, 4)}, ValueError, "`attn_mask` has the shape"),
        ({"attn_mask": torch.zeros(3, 5, dtype=torch.int64)}, TypeError, "`attn_mask` must be bool"),
        ({"dropout_p": -0.1}, ValueError, "`dropout_p`"),
        ({"scale": torch.nan}, ValueError, "scale"),
    ],
)
def test_a_refusal_names_the_argument(changes, error, words):
    valid = {"query": torch.zeros(1, 4, 3, 8), "key": torch.zeros(1, 4, 5, 8), "value": torch.zeros(1, 4, 5, 8)}
    with pytest.raises(error, match=words):
        scaled_dot_product_attention(**valid | changes)
