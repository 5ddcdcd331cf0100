"""Sequence-parallel attention over a `torch.distributed` process group."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import _torch
from ._attention import BACKWARD, Options, attend
from ._merge import merge_attention

__all__ = ["ring_attention", "shard"]

_ALL = slice(None)


def shard(tensor: torch.Tensor, *, zigzag: bool = False, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """This rank's tokens of a whole `(batch, tokens, ...)` tensor, as `ring_attention` takes them."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    count = 2 * ranks if zigzag else ranks
    if tensor.shape[1] % count:
        raise ValueError(f"{tensor.shape[1]} tokens do not divide into {count} equal parts")
    parts = tensor.tensor_split(count, dim=1)
    return torch.cat([parts[rank], parts[-1 - rank]], dim=1) if zigzag else parts[rank]


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    zigzag: bool = False,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """`flash_attn_func` over sequences whose tokens are divided equally among the ranks. Every rank must call it.

    Keys and values travel round the ring while each rank attends, so none holds more than two parts of them. Rank `r`
    has part `r`. With `zigzag` there are twice the parts, and it has the `r`-th from each end, which gives every rank
    the same causal work.
    """
    if (dtype := _torch.autocast_dtype(q)) is not None:
        q, k, v = (_torch.cast(tensor, dtype) for tensor in (q, k, v))
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError("`q`, `k` and `v` must be (batch, tokens, heads, dim)")
    ring = _Ring(group, causal, zigzag, Options(softmax_scale, soft_cap=softcap or None, log_sum_exp=True))
    scale = max(q.shape[-1], 1) ** -0.5 if softmax_scale is None else softmax_scale
    dtype_bits = q.element_size(), q.dtype == torch.bfloat16
    ring.require_same([*q.shape, *k.shape, *v.shape, *dtype_bits, causal, zigzag], [scale, softcap or 0], q.device)
    if causal and (q.shape[1] != k.shape[1] or (zigzag and q.shape[1] % 2)):
        raise ValueError(f"`causal` needs as many queries as keys, an even number with `zigzag`: {q.shape}, {k.shape}")
    output: torch.Tensor = _RingAttention.apply(ring, q, k, v)  # type: ignore[no-untyped-call]
    return output


class _Block(NamedTuple):
    """The tokens of this rank's queries, and of a visiting part of the keys, that see each other."""

    queries: slice
    keys: slice
    options: Options


class _Ring:
    def __init__(self, group: dist.ProcessGroup | None, causal: bool, zigzag: bool, options: Options) -> None:
        self.group, self.causal, self.zigzag, self.options = group, causal, zigzag, options
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)

    def require_same(self, sizes: list[int], factors: list[float], device: torch.device) -> None:
        """Unequal messages would hang the ring, and unequal factors would give each rank another function."""
        bits = struct.unpack(f"{len(factors)}i", struct.pack(f"{len(factors)}f", *factors))
        own = torch.tensor([*sizes, *bits], dtype=torch.int64, device=device)
        everyone = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(everyone, own, self.group)
        if not (torch.stack(everyone) == own).all():
            raise ValueError(
                "every rank must give `ring_attention` the same shapes, type, scale, `softcap`, `causal` and `zigzag`"
            )

    def pass_on(self, tensors: Sequence[torch.Tensor]) -> Callable[[], Sequence[torch.Tensor]]:
        """Starts sending to the next rank. The result waits for what the previous one sends."""
        if self.ranks == 1:
            return lambda: tensors
        sent = [tensor.contiguous() for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        ways = [
            (dist.isend, sent, members[(self.rank + 1) % self.ranks]),
            (dist.irecv, received, members[self.rank - 1]),
        ]
        moves = [dist.P2POp(way, tensor, peer, self.group) for way, each, peer in ways for tensor in each]
        requests = dist.batch_isend_irecv(moves)

        def wait() -> Sequence[torch.Tensor]:
            for request in requests:
                request.wait()
            moves.clear()
            return received

        return wait

    def visit(self, k: torch.Tensor, v: torch.Tensor) -> Iterator[tuple[_Block | None, torch.Tensor, torch.Tensor]]:
        """Each rank's keys and values, this one's first, while the next are on their way."""
        for step in range(self.ranks):
            arrival = self.pass_on([k, v]) if step + 1 < self.ranks else None
            yield self._block((self.rank - step) % self.ranks, k.shape[1] // 2), k, v
            if arrival:
                k, v = arrival()

    def _block(self, source: int, half: int) -> _Block | None:
        if self.causal and source == self.rank:
            return _Block(_ALL, _ALL, self.options._replace(after=0))
        if self.causal and source > self.rank:
            return _Block(slice(half, None), _ALL, self.options) if self.zigzag else None
        return _Block(_ALL, slice(half) if self.causal and self.zigzag else _ALL, self.options)


class _RingAttention(torch.autograd.Function):
    """Sums over the parts are f32, so the error does not grow with the ranks."""

    @staticmethod
    def forward(context: Any, ring: _Ring, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        for step, (block, keys, values) in enumerate(ring.visit(k, v)):
            if block is None:
                continue
            rows, columns, options = block
            part, part_lse = attend(_torch, q[:, rows], keys[:, columns], values[:, columns], options)
            if step == 0:
                total, lse = part.float(), part_lse
            else:
                total[:, rows], lse[..., rows] = merge_attention(total[:, rows], lse[..., rows], part.float(), part_lse)
        output: torch.Tensor = total.to(q.dtype)
        context.ring = ring
        context.save_for_backward(q, k, v, output, lse)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ring, (q, k, v, output, lse) = context.ring, context.saved_tensors
        dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (q, k, v))
        arrival = None
        for block, keys, values in ring.visit(k, v):
            if block:
                rows, columns, options = block
                results = upstream[:, rows], output[:, rows], lse[..., rows]
                found = _torch.run(BACKWARD, (*results, q[:, rows], keys[:, columns], values[:, columns]), options)
            # The gradients of a part follow it round, and come home one step after its last visit.
            if arrival:
                dk, dv = arrival()
            if block:
                dq[:, rows] += found[0]
                dk[:, columns] += found[1]
                dv[:, columns] += found[2]
            arrival = ring.pass_on([dk, dv])
        if arrival:
            dk, dv = arrival()
        return None, dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)
