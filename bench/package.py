"""Times the Python package: beside Rust on large inputs, and beside PyTorch's own attention on tiny ones."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import flashweld
import torch
from attention import (
    DTYPES,
    FEWEST_SAMPLES,
    GRAPH_SECONDS,
    MOST_SAMPLES,
    ROOT,
    SAMPLING_SECONDS,
    WARM_UP_SECONDS,
    Line,
    Options,
    label,
    median_seconds,
    own_lines,
    row,
)

# Batch, heads, queries, keys and head dimension.
TINY_SHAPES = [(1, 1, 1, 1, 64), (1, 4, 16, 16, 64), (1, 8, 1, 128, 128)]
TINY_CALLS, TINY_ROUNDS = 100, 11
# Length and head dimension.
LARGE_SHAPES = [(4096, 64), (4096, 128), (16384, 128)]
# A GPU slows down at its power limit, and Rust's figures come from bursts after a pause.
PAUSE_SECONDS = 0.25


def host_seconds(call: Callable[[], object], calls: int, device: str) -> float:
    """The time of one of so many calls in a row, with no graph."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def eager_seconds(call: Callable[[], object], expected: float) -> float:
    """The time of a call on a stream that is already busy, as it is in a model, sampled as Rust's graphs are."""
    calls = math.ceil(GRAPH_SECONDS / expected)
    samples = min(max(FEWEST_SAMPLES, math.ceil(SAMPLING_SECONDS / (calls * expected))), MOST_SAMPLES)
    for _ in range(math.ceil(WARM_UP_SECONDS / expected)):
        call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    marks[0].record()
    for mark in marks[1:]:
        for _ in range(calls):
            call()
        mark.record()
    marks[-1].synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))) / 1e3 / calls


def large_call(line: Line) -> Callable[[], Any]:
    shape, dtype = (line["batch"], line["length"], line["heads"], line["head_dim"]), DTYPES[line["dtype"]]
    q, k, v, upstream = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(4))
    inputs = [tensor.requires_grad_(line["backward"]) for tensor in (q, k, v)]
    output = flashweld.flash_attn_func(q, k, v, causal=line["causal"])
    if line["backward"]:
        return lambda: torch.autograd.grad(output, inputs, upstream, retain_graph=True)
    return lambda: flashweld.flash_attn_func(q, k, v, causal=line["causal"])


def show_large(program: Path) -> None:
    row("µs, and over Rust's", ["Rust", "eager", "graph", "eager", "graph"])
    for name, passes in [("forward", {}), ("backward", {"backward": True})]:
        ratios = []
        for length, dim in LARGE_SHAPES:
            cell: Options = {"device": "cuda", "causal": "no,yes", "length": length, "head-dim": dim, **passes}
            lines, failure = own_lines(program, cell)
            if failure:
                raise SystemExit(f"error: flashweld {failure}")
            for line in lines:
                call, rust = large_call(line), line["us"]
                call()
                time.sleep(PAUSE_SECONDS)
                eager = 1e6 * eager_seconds(call, rust / 1e6)
                time.sleep(PAUSE_SECONDS)
                graph = 1e6 * median_seconds(call, on_gpu=True)
                ratios.append((eager / rust, graph / rust))
                row(f"{label(line)} {name}", [rust, eager, graph, *ratios[-1]])
        row(f"geometric mean, {name}", ["", "", "", *map(statistics.geometric_mean, zip(*ratios, strict=True))])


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
            rounds = [[host_seconds(call, TINY_CALLS, device) for call in calls] for _ in range(TINY_ROUNDS)]
            own, peer = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
            row(f"{' × '.join(map(str, shape))}, {mode}", [own, peer, own - peer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=["large", "tiny"])
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        # A graph cannot capture the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    elif "large" in args.sections:
        parser.error("PyTorch finds no GPU, and only `tiny` runs without one")
    print(f"PyTorch {torch.__version__}, on {device}")
    if "tiny" in args.sections:
        show_tiny(device)
    if "large" in args.sections:
        show_large(args.flashweld.resolve())


if __name__ == "__main__":
    main()
