from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from flashweld import flash_attn_func
from flashweld.distributed import ring_attention, shard
from reference import assert_close, random


def check_rank(rank, ranks, device, store):
    torch.set_num_threads(1)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), ranks, rank)
    torch.manual_seed(0)
    for causal, zigzag, dtype in product([False, True], [False, True], [torch.float32, torch.bfloat16]):
        *whole, upstream = random([(2, 84, heads, 64) for heads in (4, 2, 2, 4)], device, dtype, requires_grad=True)
        expected = flash_attn_func(*whole, causal=causal)
        own = [shard(each, zigzag=zigzag).detach().requires_grad_() for each in whole]
        found = ring_attention(*own, causal=causal, zigzag=zigzag)
        ours = found, *torch.autograd.grad(found, own, shard(upstream, zigzag=zigzag))
        for one, other in zip(ours, (expected, *torch.autograd.grad(expected, whole, upstream)), strict=True):
            assert_close(one, shard(other, zigzag=zigzag))
    if ranks > 1:
        with pytest.raises(ValueError, match="every rank"):
            ring_attention(*(each[:, : rank + 1] for each in own))
        for unequal in ({"softmax_scale": 0.1 + rank}, {"softcap": 30.0 * rank}):
            with pytest.raises(ValueError, match="every rank"):
                ring_attention(*own, **unequal)
        with pytest.raises(ValueError, match="every rank"):
            ring_attention(*(each.half() if rank else each for each in own))
        assert torch.equal(ring_attention(*own, softmax_scale=0.125 if rank else None), ring_attention(*own))
    dist.destroy_process_group()


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cpu", 3), pytest.param("cuda", 1, marks=pytest.mark.cuda)])
def test_ranks_reproduce_one_rank_s_output_and_gradients(device, ranks, tmp_path):
    torch.multiprocessing.spawn(check_rank, (ranks, device, tmp_path / "store"), ranks)
