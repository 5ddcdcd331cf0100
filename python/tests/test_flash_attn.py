from itertools import accumulate, pairwise

import pytest
import reference
import torch
from flashweld import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, merge_attention
from reference import assert_close, assert_same_gradients, random, usual_dtype

pytestmark = pytest.mark.usefixtures("poisoned")


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (70, 131, {"causal": True}),
        (131, 70, {"causal": True, "softmax_scale": 0.2}),
        (70, 131, {"window_size": (9, 3)}),
        (70, 70, {"window_size": (20, 5), "causal": True, "softcap": 2.0}),
        (33, 70, {"alibi_slopes": (4,)}),
        (33, 70, {"alibi_slopes": (2, 4), "causal": True}),
    ],
)
def test_options_mean_what_flash_attn_says(device, queries, keys, options):
    dtype = usual_dtype(device)
    inputs = random([(2, queries, 4, 64), (2, keys, 2, 64), (2, keys, 2, 64)], device, dtype, requires_grad=True)
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": torch.rand(options["alibi_slopes"], device=device) / 4}
    found, lse, _ = flash_attn_func(*inputs, **options, return_attn_probs=True)
    expected, expected_lse = reference.attention(*inputs, **options)
    assert_close(found, expected)
    assert torch.equal(lse.isneginf(), expected_lse.isneginf())
    lse, expected_lse = (each.nan_to_num(neginf=0) for each in (lse, expected_lse))
    assert_close(lse, expected_lse, dtype)
    assert_same_gradients([found, lse], [expected, expected_lse], inputs, dtype)


def test_packed_sequences_attend_alone_and_spare_tokens_get_zeros(device):
    dtype, ends = usual_dtype(device), [[0, *accumulate(lengths)] for lengths in ([0, 70, 3, 5], [3, 90, 0, 2])]
    inputs = q, k, v = random([(80, 4, 64), (99, 2, 64), (99, 2, 64)], device, dtype, requires_grad=True)
    offsets = [integers(each, device) for each in ends]
    found, lse, _ = flash_attn_varlen_func(*inputs, *offsets, 70, 90, causal=True, return_attn_probs=True)
    parts = [
        reference.attention(q[None, a:b], k[None, c:d], v[None, c:d], causal=True)
        for (a, b), (c, d) in zip(*map(pairwise, ends), strict=True)
    ]
    expected = torch.cat([part[0][0] for part in parts] + [q.new_zeros(2, 4, 64)])
    assert_close(found, expected)
    assert_close(lse[:, :70], parts[1][1][0], dtype)
    assert_same_gradients([found], [expected], inputs, dtype)


def test_packed_queries_read_pages(device):
    q, keys, values = random([(23, 4, 64), (9, 16, 2, 64), (9, 16, 2, 64)], device, usual_dtype(device))
    table = integers([[4, 1, 7], [2, -1, -1]], device)
    offsets = integers([0, 20, 23], device), integers([0, 40, 50], device)
    found = flash_attn_varlen_func(q, keys, values, *offsets, 20, 40, causal=True, block_table=table)
    for rows, pages, length in [(slice(20), [4, 1, 7], 40), (slice(20, 23), [2], 10)]:
        own = [pool[pages].flatten(0, 1)[None, :length] for pool in (keys, values)]
        assert_close(found[rows], reference.attention(q[None, rows], *own, causal=True)[0][0])


def rotated(rows, angles, interleaved):
    pairs = angles.shape[-1]
    order = torch.arange(2 * pairs).view((pairs, 2) if interleaved else (2, pairs))
    first, second = order.T if interleaved else order
    turned = torch.complex(rows[..., first].double(), rows[..., second].double()) * (1j * angles[:, None]).exp()
    result = rows.double().clone()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@pytest.mark.parametrize("storage", ["plain", "indexed", "paged", "leftpad"])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_the_cache_gets_rotated_keys_and_is_attended_to(device, storage, causal, interleaved):
    dtype, starts, pads = usual_dtype(device), [30, 7], [0, 0]
    q, k, v = random([(2, 3, 4, 64), (2, 3, 2, 64), (2, 3, 2, 64)], device, dtype)
    caches = random([(8, 16, 2, 64) if storage == "paged" else (3, 48, 2, 64)] * 2, device, dtype)
    places, options = [[0], [1]], {}
    if storage == "indexed":
        places, options = [[2], [0]], {"cache_batch_idx": integers([2, 0], device)}
    elif storage == "paged":
        places = [[5, 0, 3], [6, 1, 2]]
        options = {"block_table": integers(places, device)}
    elif storage == "leftpad":
        pads = [11, 0]
        options = {"cache_leftpad": integers(pads, device)}
    before = [cache.clone() for cache in caches]
    angles = torch.rand(48, 16, device=device, dtype=torch.float64) * 6
    options |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype), "causal": causal}
    found = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=integers(starts, device), rotary_interleaved=interleaved, **options
    )
    for index, (start, pad, place) in enumerate(zip(starts, pads, places, strict=True)):
        keys, values = (cache[place].flatten(0, 1).double() for cache in before)
        new = slice(start, start + 3)
        keys[new], values[new] = rotated(k[index], angles[new], interleaved), v[index]
        assert_close(caches[0][place].flatten(0, 1), keys)
        assert torch.equal(caches[1][place].flatten(0, 1).double(), values)
        query = rotated(q[index], angles[new] if causal else angles[start : start + 1], interleaved)
        seen = [rows[None, pad : start + 3] for rows in (keys, values)]
        assert_close(found[index], reference.attention(query[None], *seen, causal=causal)[0][0])


def test_unused_slots_may_hold_nan(device):
    cache = torch.full((1, 128, 1, 64), torch.nan, device=device, dtype=usual_dtype(device))
    cache[:, :48] = 1
    output, lse = flash_attn_with_kvcache(cache[:, :1] * 0, cache, cache, cache_seqlens=48, return_softmax_lse=True)
    assert (output == 1).all() and lse.exp().item() == pytest.approx(48, rel=1e-4)


@pytest.mark.parametrize("wrong", [-1, -(2**31), 1000, 2**31 - 1])
def test_the_kernels_stay_inside_their_tensors_whatever_the_indices(device, wrong):
    """The ops, unlike the functions, never look at the indices on the host. NaN lies around each tensor."""

    def fenced(*shape):
        memory = torch.full((3, *shape), torch.nan, device=device, dtype=usual_dtype(device))
        return memory[1].fill_(1)

    def attend(q, k, *indices):
        indices = [None if each is None else integers(each, device) for each in indices]
        options = None, None, None, False, None, None, None, False, False, False, False
        return torch.ops.flashweld.attention(q, k, k, None, None, None, None, *indices, *options)[0]

    packed = attend(fenced(9, 1, 64), fenced(9, 1, 64), [0, 4, wrong], [0, 4, wrong], None, None)
    padded = attend(fenced(2, 1, 1, 64), fenced(2, 16, 1, 64), None, None, [5, wrong], None)
    paged = attend(fenced(2, 1, 1, 64), fenced(2, 16, 1, 64), None, None, [5, 5], [[0], [wrong]])
    assert packed.isfinite().all() and padded.isfinite().all()
    assert (packed[:4] == 1).all() and (padded[0] == 1).all() and (paged[0] == 1).all()


def test_merged_parts_have_the_output_and_gradients_of_the_whole(device):
    dtype = usual_dtype(device)
    inputs = q, k, v = random([(2, 50, 4, 64), (2, 90, 2, 64), (2, 90, 2, 64)], device, dtype, requires_grad=True)
    earlier = flash_attn_func(q, k[:, :40], v[:, :40], return_attn_probs=True)
    later = flash_attn_func(q, k[:, 40:], v[:, 40:], causal=True, return_attn_probs=True)
    nothing = flash_attn_func(q, k[:, :0], v[:, :0], return_attn_probs=True)
    found = merge_attention(*merge_attention(*nothing[:2], *earlier[:2]), *later[:2])
    expected = reference.attention(*inputs, causal=True)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, dtype)
    assert_same_gradients(found, expected, inputs, dtype)


Q, CACHE, PACKED = torch.zeros(2, 1, 2, 8), torch.zeros(2, 4, 2, 8), torch.zeros(6, 2, 8)


def varlen(offsets, longest=6, dtype=torch.int32, **options):
    offsets = torch.tensor(offsets, dtype=dtype)
    return flash_attn_varlen_func(PACKED, PACKED, PACKED, offsets, offsets, longest, longest, **options)


def cached(*new, **options):
    options = {name: integers(value, "cpu") if isinstance(value, list) else value for name, value in options.items()}
    return flash_attn_with_kvcache(Q, CACHE, CACHE, *new, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: flash_attn_func(Q, Q, Q, 0.1, return_attn_probs=True), NotImplementedError, "return_attn_probs"),
        (lambda: flash_attn_func(Q, Q, Q, alibi_slopes=torch.zeros(3)), ValueError, "alibi_slopes"),
        (lambda: flash_attn_func(Q, Q, Q, softcap=-1), ValueError, "soft cap"),
        (lambda: flash_attn_func(PACKED, Q, Q), ValueError, "4 dimensions"),
        (lambda: varlen([0, 7]), ValueError, "cu_seqlens_q"),
        (lambda: varlen([0, 5, 3]), ValueError, "falls after entry 1"),
        (lambda: varlen([0, 6], longest=5), ValueError, "max_seqlen_q"),
        (lambda: varlen([0, 6], dtype=torch.int64), TypeError, "`cu_seqlens_q` must be int32"),
        (lambda: varlen([0, 6], alibi_slopes=torch.zeros(1, 2)), NotImplementedError, "alibi_slopes"),
        (lambda: cached(num_splits=2), NotImplementedError, "num_splits"),
        (lambda: cached(Q, Q), ValueError, "`k` needs `cache_seqlens`"),
        (lambda: cached(Q, cache_seqlens=1), ValueError, "`k` needs `v`"),
        (lambda: cached(Q, Q, cache_seqlens=[0, 4]), ValueError, "cache_seqlens"),
        (lambda: cached(cache_seqlens=[-1, 4]), ValueError, "cache_seqlens"),
        (lambda: cached(cache_batch_idx=[0, 2]), ValueError, "cache_batch_idx"),
        (lambda: cached(cache_seqlens=3, block_table=[[0], [2]]), ValueError, "block_table"),
        (lambda: merge_attention(Q, Q[..., 0], Q, Q[..., 0]), ValueError, "lse_a"),
    ],
)
def test_a_refusal_names_the_argument(call, error, words):
    with pytest.raises(error, match=words):
        call()
