"""Times the Python package: beside Rust on large inputs, and beside PyTorch's own attention on tiny ones."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flashweld
import torch
from attention import DTYPES, GRAPH_SECONDS, ROOT, Line, Options, label, median_seconds, own_lines, row

# Batch, heads, queries, keys and head dimension.
TINY_SHAPES = [(1, 1, 1, 1, 64), (1, 4, 16, 16, 64), (1, 8, 1, 128, 128)]
TINY_CALLS, TINY_ROUNDS = 200, 15


def eager_seconds(call: Callable[[], object], calls: int, device: str) -> float:
    """The time of one of so many calls in a row, with no graph."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def large_call(line: Line, device: str) -> Callable[[], Any]:
    shape = line["batch"], line["length"], line["heads"], line["head_dim"]
    place = {"device": device, "dtype": DTYPES[line["dtype"]], "requires_grad": line["backward"]}
    q, k, v, upstream = (torch.randn(shape, **place) for _ in range(4))
    if not line["backward"]:
        return lambda: flashweld.flash_attn_func(q, k, v, causal=line["causal"])
    output = flashweld.flash_attn_func(q, k, v, causal=line["causal"])
    return lambda: torch.autograd.grad(output, [q, k, v], upstream, retain_graph=True)


def show_large(program: Path, device: str) -> None:
    row("µs", ["Rust", "eager", "graph", "eager ÷", "graph ÷"])
    cells: list[Options] = [{"length": 2048, "batch": 1, "heads": 8}]
    if device == "cuda":
        cells = [{"length": length, "head-dim": dim} for dim in (64, 128) for length in (4096, 16384)]
    for passes in ({}, {"backward": True}):
        for cell in cells:
            lines, failure = own_lines(program, {"device": device, "causal": "no,yes", **cell, **passes})
            if failure:
                raise SystemExit(f"error: flashweld {failure}")
            for line in lines:
                call, rust = large_call(line, device), line["us"]
                graph = 1e6 * median_seconds(call, device == "cuda")
                calls = math.ceil(GRAPH_SECONDS * 1e6 / rust)
                eager = 1e6 * statistics.median(eager_seconds(call, calls, device) for _ in range(9))
                row(label(line) + " backward" * line["backward"], [rust, eager, graph, eager / rust, graph / rust])


def tiny_call(attend: Callable[..., torch.Tensor], inputs: list[torch.Tensor], mode: str) -> Callable[[], Any]:
    q, k, v = (tensor.detach().requires_grad_(mode != "inference") for tensor in inputs)
    if mode == "both passes":
        return lambda: torch.autograd.grad(attend(q, k, v), [q, k, v], inputs[0])
    return lambda: attend(q, k, v)


def show_tiny(device: str) -> None:
    row("µs a call", ["flashweld", "PyTorch", "difference"])
    functions = flashweld.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    for mode in ("inference", "training", "both passes"):
        for shape in TINY_SHAPES:
            batch, heads, queries, keys, dim = shape
            sizes = [(batch, heads, tokens, dim) for tokens in (queries, keys, keys)]
            inputs = [torch.randn(size, device=device, dtype=torch.bfloat16) for size in sizes]
            calls = [tiny_call(function, inputs, mode) for function in functions]
            rounds = [[eager_seconds(call, TINY_CALLS, device) for call in calls] for _ in range(TINY_ROUNDS)]
            own, peer = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
            row(f"{' × '.join(map(str, shape))}, {mode}", [own, peer, own - peer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["large", "tiny"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    args = parser.parse_args()
    if args.device == "cuda":
        # A graph cannot capture the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    print(f"PyTorch {torch.__version__}, on {args.device}")
    if args.section == "large":
        show_large(args.flashweld.resolve(), args.device)
    else:
        show_tiny(args.device)


if __name__ == "__main__":
    main()
