"""Times the Python package: beside Rust on large attention, and beside PyTorch's own functions otherwise."""

import argparse
import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, cycle, pairwise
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
    fill_kernel_cache,
    label,
    median_seconds,
    own_lines,
    row,
)
from flashweld._torch import queue
from results import Result
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import linear, scaled_dot_product_attention

# Batch, heads, queries, keys and head dimension.
TINY_SHAPES = [(1, 1, 1, 1, 64), (1, 4, 16, 16, 64), (1, 8, 1, 128, 128)]
# Length and head dimension.
LARGE_SHAPES = [(4096, 64), (4096, 128), (16384, 128)]
# A GPU slows down at its power limit, and Rust's figures come from bursts after a pause.
PAUSE_SECONDS = 0.25
# A Llama 8B's. Matrices take turns until no cache holds them.
HEADS, KV_HEADS, HEAD_DIM, MATRIX, MATRIX_TURNS = 32, 8, 128, (4096, 14_336), 8
PACKED_LENGTHS = [[3, 17, 41], [1, 77, 333, 1021, 2049]]
ROUNDS, ROUND_SECONDS, MOST_CALLS = 21, 0.004, 100

Call = Callable[[], Any]


def host_seconds(call: Callable[[], object], calls: int, device: str) -> float:
    """The time of one of so many calls in a row, with no graph."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def microseconds(calls: Sequence[Call], device: str) -> list[float]:
    """The median time of each. They take turns, since the host's speed drifts."""
    slowest = max(min(host_seconds(call, 1, device) for _ in range(3)) for call in calls)
    count = min(math.ceil(ROUND_SECONDS / slowest), MOST_CALLS)
    rounds = [[host_seconds(call, count, device) for call in calls] for _ in range(ROUNDS)]
    return [1e6 * statistics.median(times) for times in zip(*rounds, strict=True)]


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


def large_cell(length: int, dim: int, passes: Options) -> Options:
    return {"device": "cuda", "causal": "no,yes", "length": length, "head-dim": dim, "checked-rows": 1, **passes}


def time_large(program: Path) -> Iterator[Result]:
    directions: dict[str, Options] = {"forward": {}, "backward": {"backward": True}}
    fill_kernel_cache(program, [large_cell(*shape, each) for shape in LARGE_SHAPES[:2] for each in directions.values()])
    row("µs, and over Rust's", ["Rust", "eager", "graph", "eager", "graph"])
    for name, passes in directions.items():
        ratios = []
        for length, dim in LARGE_SHAPES:
            lines, failure = own_lines(program, large_cell(length, dim, passes))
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
                yield Result("python large", f"{label(line)} {name}", eager, rust, "Rust", "µs")
        row(f"geometric mean, {name}", ["", "", "", *map(statistics.geometric_mean, zip(*ratios, strict=True))])


def empty_function(inputs: list[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The floor of any binding in Python: it allocates and saves what attention does, and launches nothing."""
    allocate, layouts = queue(inputs[0])[0], [(tuple(each.shape), each.stride(), each.dtype) for each in inputs]
    of_lse = (math.prod(inputs[0].shape[:-1]),), (1,), torch.float32

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: torch.Tensor) -> Any:
            context.save_for_backward(output := allocate(*layouts[0]), allocate(*of_lse), *tensors)
            return output

        @staticmethod
        def backward(context: Any, upstream: torch.Tensor) -> Any:
            return context.saved_tensors and (allocate(*layouts[0]), allocate(*layouts[1]), allocate(*layouts[2]))

    # Like the package, it skips the Python half of `Function.apply`.
    apply: Callable[..., torch.Tensor] = vars(torch._C._FunctionBase)["apply"].__get__(None, Empty)
    return apply


def tiny_call(attend: Callable[..., torch.Tensor], inputs: list[torch.Tensor], mode: str) -> Call:
    q, k, v = (tensor.detach().requires_grad_(mode != "inference") for tensor in inputs)
    if mode == "both passes":
        return lambda: torch.autograd.grad(attend(q, k, v), [q, k, v], inputs[0])
    return lambda: attend(q, k, v)


def randoms(device: str, *shapes: Sequence[int]) -> Any:
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def time_tiny(device: str) -> Iterator[Result]:
    row("µs a call", ["flashweld", "PyTorch", "difference", "floor"])
    for mode in ("inference", "training", "both passes"):
        for shape in TINY_SHAPES:
            batch, heads, queries, keys, dim = shape
            inputs = randoms(device, *((batch, heads, tokens, dim) for tokens in (queries, keys, keys)))
            functions = flashweld.scaled_dot_product_attention, scaled_dot_product_attention, empty_function(inputs)
            own, peer, floor = microseconds([tiny_call(function, inputs, mode) for function in functions], device)
            work = f"{' × '.join(map(str, shape))}, {mode}"
            row(work, [own, peer, own - peer, "" if mode == "inference" else floor])
            yield Result("python tiny", work, own, peer, "PyTorch", "µs")


def compare(section: str, work: str, device: str, own: Call, peers: dict[str, Call]) -> Result:
    """Times a call beside the fastest of its peers."""
    own_time, *times = microseconds([own, *peers.values()], device)
    peer_time, peer_name = min(zip(times, peers, strict=True))
    print(result := Result(f"python {section}", work, own_time, peer_time, peer_name, "µs"), flush=True)
    return result


def in_turns(layers: Sequence[Callable[[torch.Tensor], object]], x: torch.Tensor) -> Call:
    turns = cycle(layers)
    return lambda: next(turns)(x)


def time_linear(device: str) -> Iterator[Result]:
    (weight,) = randoms(device, MATRIX)
    dense = [partial(linear, weight=weight.clone()) for _ in range(MATRIX_TURNS)]
    for weight_type in ("Q4_0", "Q4_K"):
        layer = flashweld.QuantizedLinear(weight, weight_type=weight_type)
        layers = [copy.deepcopy(layer) for _ in range(MATRIX_TURNS)]
        for tokens in (1, 16, 512):
            (x,) = randoms(device, (tokens, MATRIX[1]))
            work = f"{weight_type}, {MATRIX[0]} × {MATRIX[1]} × {tokens}"
            yield compare("linear", work, device, in_turns(layers, x), {"bf16 linear": in_turns(dense, x)})


def time_cache(device: str) -> Iterator[Result]:
    for keys in (128, 32_768):
        q, k, v = randoms(device, (1, 1, HEADS, HEAD_DIM), *[(1, keys, KV_HEADS, HEAD_DIM)] * 2)
        lengths = torch.tensor([keys], dtype=torch.int32, device=device)
        own = partial(flashweld.flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths)
        q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (q, k, v))
        peer = partial(scaled_dot_product_attention, q, k, v, enable_gqa=True)
        yield compare("cache", f"one query, {keys} keys", device, own, {"SDPA": peer})


def attend_to_each(sequences: list[Any]) -> list[torch.Tensor]:
    return [scaled_dot_product_attention(*inputs) for inputs in sequences]


def time_varlen(device: str) -> Iterator[Result]:
    for lengths in PACKED_LENGTHS:
        inputs = randoms(device, *[(sum(lengths), HEADS, HEAD_DIM)] * 3)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        arguments: list[Any] = [*inputs, offsets, offsets, max(lengths), max(lengths)]
        parts = [tensor.transpose(0, 1)[None].split(lengths, dim=2) for tensor in inputs]
        peers: dict[str, Call] = {"SDPA on each": partial(attend_to_each, list(zip(*parts, strict=True)))}
        if device == "cuda":
            peers["varlen_attn"] = partial(varlen_attn, *arguments)
        own = partial(flashweld.flash_attn_varlen_func, *arguments)
        yield compare("varlen", f"lengths {' + '.join(map(str, lengths))}", device, own, peers)


SECTIONS = {"tiny": time_tiny, "linear": time_linear, "cache": time_cache, "varlen": time_varlen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=[*SECTIONS, "large"])
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    parser.add_argument("--json", type=Path, help="a file that gets a line for each comparison")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        # A graph cannot capture the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    elif "large" in args.sections:
        parser.error("PyTorch finds no GPU, which `large` needs")
    print(f"PyTorch {torch.__version__}, on {device}")
    for name in args.sections:
        start = time.perf_counter()
        for result in time_large(args.flashweld.resolve()) if name == "large" else SECTIONS[name](device):
            result.append_to(args.json)
        print(f"{name} took {time.perf_counter() - start:.1f} s\n")


if __name__ == "__main__":
    main()
