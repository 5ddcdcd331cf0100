from itertools import pairwise

import pytest
import reference
import torch
from flashweld import CacheFullError, KVCache
from reference import assert_close, random

SHAPE = {"layers": 1, "heads": 4, "kv_heads": 2, "head_dim": 64, "context": 256}


def tokens(batch, count, device):
    return random([(batch, count, heads, 64) for heads in (4, 2, 2)], device)


def step(cache, sequences, rows, start, end):
    cache.begin(sequences, end - start)
    return cache.attend(0, *(each[:, start:end] for each in rows))


@pytest.mark.parametrize(("format", "tolerance"), [("f16", 2e-3), ("tq8", 0.02), ("tq4", 0.15)])
def test_a_prompt_and_decoding_are_causal_attention(device, format, tolerance):
    cache, rows = KVCache(**SHAPE, format=format, window=150, softcap=5.0, device=device), tokens(1, 200, device)
    sequences, ends = [cache.open()], [0, 100, 180, 190, *range(191, 201)]
    found = torch.cat([step(cache, sequences, rows, *span) for span in pairwise(ends)], 1)
    expected = reference.attention(*rows, causal=True, window_size=(149, 0), softcap=5.0)[0]
    assert_close(found, expected, tolerance=tolerance)
    assert cache.length(sequences[0]) == 200


def test_a_fork_goes_its_own_way_and_a_rollback_is_exact(device):
    cache, rows = KVCache(**SHAPE, format="tq4", sequences=2, device=device), tokens(1, 140, device)
    parent = cache.open()
    step(cache, [parent], rows, 0, 126)
    child = cache.fork(parent)
    expected = step(cache, [parent], rows, 126, 130)
    step(cache, [child], rows, 130, 140)
    cache.truncate(child, 126)
    assert torch.equal(step(cache, [child], rows, 126, 130), expected)


def test_sequences_of_a_step_may_add_different_numbers(device):
    cache, rows = KVCache(**SHAPE, sequences=2, device=device), tokens(2, 5, device)
    sequences = [cache.open(), cache.open()]
    cache.begin(sequences, [5, 2])
    found, expected = cache.attend(0, *rows), reference.attention(*rows, causal=True)[0]
    assert_close(found[0], expected[0], torch.float16)
    assert_close(found[1, :2], expected[1, :2], torch.float16)
    assert [cache.length(each) for each in sequences] == [5, 2]


def test_misuse_is_refused():
    cache, rows = KVCache(**SHAPE, capacity=64), tokens(1, 65, "cpu")
    sequence = cache.open()
    with pytest.raises(ValueError, match="call `begin`"):
        cache.attend(0, *rows)
    with pytest.raises(CacheFullError):
        cache.begin([sequence], 65)
    cache.reserve(128)
    cache.begin([sequence], 65)
    with pytest.raises(ValueError, match="`key` must have the shape"):
        cache.attend(0, rows[0], rows[0], rows[2])
    with pytest.raises(ValueError, match="no layer 1"):
        cache.attend(1, *rows)
    with pytest.raises(NotImplementedError, match="no gradient"):
        cache.attend(0, rows[0].requires_grad_(), *rows[1:])
    cache.free(sequence)
    with pytest.raises(ValueError, match="not in this cache"):
        cache.length(sequence)


@pytest.mark.cuda
def test_one_graph_serves_every_step_and_its_memory_stays_put():
    caches, rows = [KVCache(**SHAPE, format="tq4", device="cuda") for _ in range(2)], tokens(1, 70, "cuda")
    graphed, eager = ([cache.open()] for cache in caches)
    inputs, graph = [each[:, :1].clone() for each in rows], torch.cuda.CUDAGraph()
    for position in range(70):
        caches[0].begin(graphed, 1)
        if position == 0:
            caches[0].attend(0, *inputs)
            with torch.cuda.graph(graph):
                found = caches[0].attend(0, *inputs)
        for target, source in zip(inputs, rows, strict=True):
            target.copy_(source[:, position : position + 1])
        graph.replay()
        assert torch.equal(found, step(caches[1], eager, rows, position, position + 1))
    with pytest.raises(ValueError, match="a graph holds its memory"):
        caches[0].begin(graphed, 100)
    caches[0].forget_graphs()
    caches[0].begin(graphed, 100)
