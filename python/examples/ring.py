"""Attention over a sequence that two ranks share: `torchrun --nproc-per-node 2 ring.py`."""

import torch
import torch.distributed as dist
from flashweld import flash_attn_func
from flashweld.distributed import ring_attention, shard

dist.init_process_group("gloo")
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 512, 4, 64)

own_q, own_k, own_v = (shard(tensor, zigzag=True) for tensor in (q, k, v))
output = ring_attention(own_q, own_k, own_v, causal=True, zigzag=True)

torch.testing.assert_close(output, shard(flash_attn_func(q, k, v, causal=True), zigzag=True))
print(f"rank {dist.get_rank()} attended from {output.shape[1]} of 512 tokens")
dist.destroy_process_group()
