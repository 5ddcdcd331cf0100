"""Times attention in flashweld and in PyTorch's back ends in one run, and prints the ratios."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from results import Result
from torch.nn.attention import SDPBackend, sdpa_kernel

ROOT = Path(__file__).resolve().parent.parent
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
CPU_THREADS = 2
# These follow `time_briefly` in crates/flashweld-cli/src/bench/meter.rs.
WARM_UP_SECONDS, GRAPH_SECONDS, SAMPLING_SECONDS = 0.010, 0.004, 0.040
FEWEST_SAMPLES, MOST_SAMPLES = 5, 15

Options = dict[str, object]
Line = dict[str, Any]


def own_lines(program: Path, options: Options) -> tuple[list[Line], str]:
    """What `flashweld bench attention` measured, and why it failed if it did."""
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    finished = subprocess.run(
        [program, "bench", "attention", "--json", *words], check=False, capture_output=True, text=True
    )
    lines = [json.loads(line) for line in finished.stdout.splitlines()]
    failure = f"{' '.join(words)} ended with {finished.returncode}: {finished.stderr}" if finished.returncode else ""
    return [line for line in lines if "us" in line], failure


def median_seconds(call: Callable[[], object], on_gpu: bool) -> float:
    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def samples(work: Callable[[], object], seconds: float, fewest: int, most: float) -> list[float]:
        taken: list[float] = []
        while len(taken) < fewest or (len(taken) < most and sum(taken) < seconds):
            taken.append(timed(work))
        return taken

    # The first call also builds cuDNN's plan.
    calls = math.ceil(GRAPH_SECONDS / min(timed(call) for _ in range(3)))
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for _ in range(calls):
                call()
    replay = graph.replay if on_gpu else lambda: [call() for _ in range(calls)]
    samples(replay, WARM_UP_SECONDS, 1, math.inf)
    return statistics.median(samples(replay, SAMPLING_SECONDS, FEWEST_SAMPLES, MOST_SAMPLES)) / calls


class Peer:
    """PyTorch, on the call that one of flashweld's lines describes."""

    def __init__(self, line: Line) -> None:
        self.line, self.on_gpu = line, line["device"].startswith("cuda")
        place: dict[str, Any] = {"device": "cuda" if self.on_gpu else "cpu", "dtype": DTYPES[line["dtype"]]}
        length = line["length"]
        shape = line["batch"], line["heads"], length, line["head_dim"]
        self.inputs = [torch.randn(shape, requires_grad=line["backward"], **place) for _ in range(3)]
        self.upstream = torch.randn(shape, **place)
        self.mask = None
        if line["mask"] == "bias":
            self.mask = torch.randn(1, 1, length, length, **place)
        elif line["mask"] == "boolean":
            self.mask = torch.rand(1, 1, length, length, **place) > 1 / 8

    def attend(self) -> Any:
        q, k, v = self.inputs
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, self.mask, is_causal=self.line["causal"])

    def timed_call(self) -> Callable[[], Any]:
        """The forward pass, or the backward pass of one that has run."""
        if not self.line["backward"]:
            return self.attend
        output = self.attend()
        return lambda: torch.autograd.grad(output, self.inputs, self.upstream, retain_graph=True)

    def attempt(self, backend: str, measure: Callable[[], list[float]]) -> list[float]:
        """NaN for each result, with the reason on stderr, if the back end does not take the call."""
        try:
            with sdpa_kernel(BACKENDS[backend]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return measure()
        except RuntimeError as error:
            print(f"note: {backend} on {label(self.line)}: {repr(error)[:120]}", file=sys.stderr)
            return [math.nan] * len(self.line["errors"])

    def rate(self, backend: str) -> float:
        teraflop: float = self.line["tflop_per_s"] * self.line["us"] / 1e6
        return teraflop / self.attempt(backend, lambda: [median_seconds(self.timed_call(), self.on_gpu)])[0]

    def errors(self) -> list[float]:
        """The root mean square of each result's error against f64, relative to that of the result."""
        inputs = queries, keys, values = [tensor.detach().double().requires_grad_() for tensor in self.inputs]
        scores = queries @ keys.mT / math.sqrt(queries.shape[-1])
        if self.line["causal"]:
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        output = scores.softmax(-1) @ values
        if self.line["backward"]:
            pairs = zip(self.timed_call()(), torch.autograd.grad(output, inputs, self.upstream.double()), strict=True)
        else:
            pairs = zip([self.attend()], [output.detach()], strict=True)
        return [float((found.double() - exact).norm() / exact.norm()) for found, exact in pairs]


def label(line: Line) -> str:
    options = [f"{name}={line[name]}" for name in ("window", "soft_cap", "mask") if line[name] is not None]
    words = [line["dtype"], f"D={line['head_dim']}", f"L={line['length']}", *["causal"] * line["causal"], *options]
    return " ".join(words + ["WRONG"] * bool(line["fault"]))


def row(name: str, cells: Iterable[float | str]) -> None:
    def show(cell: float | str) -> str:
        return cell if isinstance(cell, str) else "n/a" if math.isnan(cell) else f"{cell:#.4g}"

    print(f"{name:<42}" + "".join(f"{show(cell):>12}" for cell in cells), flush=True)


def compare(lines: list[Line], backends: list[str]) -> list[list[float]]:
    """Prints each rate beside PyTorch's, then ours as a multiple of each, and returns the rows. Lines gain `peers`."""
    row("TFLOP/s", ["flashweld", *backends, *(f"/ {backend}" for backend in backends)])
    table = []
    for line in lines:
        rates = list(map(Peer(line).rate, backends))
        table.append([line["tflop_per_s"], *rates, *(line["tflop_per_s"] / rate for rate in rates)])
        row(label(line), table[-1])
        line["peers"] = [(rate, backend) for rate, backend in zip(rates, backends, strict=True) if not math.isnan(rate)]
    return table


def show_grid(lines: list[Line]) -> None:
    columns = list(zip(*compare(lines, ["cuDNN", "flash"]), strict=True))
    row(f"geometric mean of {len(lines)}", (math.exp(statistics.fmean(map(math.log, column))) for column in columns))
    row("lowest", (math.nan if any(map(math.isnan, column)) else min(column) for column in columns))


def show_cliffs(lines: list[Line]) -> None:
    def is_plain(line: Line) -> bool:
        options = [line[name] for name in ("window", "soft_cap", "mask")]
        return line["head_dim"].bit_count() == line["length"].bit_count() == 1 and options == [None] * 3

    plain = {(line["head_dim"], line["causal"]): line["tflop_per_s"] for line in lines if is_plain(line)}
    row("share of the plain case with the next", ["TFLOP/s", "smaller D", "larger D"])
    for line in lines:
        if not is_plain(line) and not line["mask"]:
            dims = [2 ** rounded(math.log2(line["head_dim"])) for rounded in (math.floor, math.ceil)]
            rate = line["tflop_per_s"]
            row(label(line), [rate, *(rate / plain.get((dim, line["causal"]), math.nan) for dim in dims)])
    compare([line for line in lines if line["mask"]], ["cuDNN", "efficient"])


def show_error(lines: list[Line]) -> None:
    row("relative error against f64", ["flashweld", "flash", "/ flash"])
    for line in lines:
        peer = Peer(line)
        names = ["dQ", "dK", "dV"] if line["backward"] else [""]
        for name, own, error in zip(names, line["errors"], peer.attempt("flash", peer.errors), strict=True):
            row(f"{label(line)} {name}", [own, error, own / error])


def show_switches(lines: list[Line]) -> None:
    row("subtiling, pipelining", ["TFLOP/s", "/ both off"])
    for line in lines:
        name = f"{label(line)}: {line['subtiling']}, {line['pipelining']}"
        row(name, [line["tflop_per_s"], line["gain_of_switches"] or 1.0])


def show_quantized(lines: list[Line]) -> None:
    row("quantizing included", ["TFLOP/s", "/ floats", "1 - cosine"])
    for line in lines:
        name = f"{label(line)} {line['strategy'] or ''}"
        row(name, [line["tflop_per_s"], line.get("gain_over_floats", 1.0), f"{1 - line['cosine']:.2e}"])


def show_long(lines: list[Line]) -> None:
    row("bytes", ["TFLOP/s", "output", "workspace"])
    for line in lines:
        output = math.prod(line[name] for name in ("batch", "heads", "queries", "value_dim"))
        row(
            label(line),
            [line["tflop_per_s"], str(output * DTYPES[line["dtype"]].itemsize), str(line["workspace_bytes"])],
        )


@dataclass
class Section:
    runs: list[Options]
    show: Callable[[list[Line]], object]


AT_4096: Options = {"length": 4096, "causal": "no,yes"}
EVERY_ROW: Options = {
    "head-dim": "64,128",
    "length": 1024,
    "causal": "no,yes",
    "batch": 1,
    "heads": 4,
    "checked-rows": 4096,
}
ON_CPU: Options = {"device": "cpu", "threads": CPU_THREADS, "length": 2048, "batch": 1, "heads": 8}
CPU_RUNS = [ON_CPU | {"dtype": dtype} for dtype in ("f32", "bf16")]
BACKWARD: Options = {"backward": True}
SECTIONS = {
    "grid": Section([{"grid": True}], show_grid),
    "wide": Section([AT_4096 | {"head-dim": 512}], lambda lines: compare(lines, ["efficient"])),
    "cliffs": Section(
        [
            AT_4096 | {"head-dim": "64,80,96,128,192,256"},
            AT_4096 | {"length": 4097},
            AT_4096 | {"window": 1024},
            AT_4096 | {"soft-cap": 50},
            {"length": 4096, "mask": "bias"},
            {"length": 4096, "mask": "boolean"},
        ],
        show_cliffs,
    ),
    "error": Section([EVERY_ROW | {"dtype": dtype} for dtype in ("f16", "bf16")], show_error),
    "long": Section([{"length": "32768,131072", "causal": "yes", "batch": 1, "heads": 4}], show_long),
    "backward": Section([BACKWARD | {"grid": True}], show_grid),
    "backward-wide": Section(
        [BACKWARD | AT_4096 | {"head-dim": 512}], lambda lines: compare(lines, ["efficient", "math"])
    ),
    "backward-switches": Section(
        [BACKWARD | AT_4096 | {"head-dim": "64,128,256", "subtiling": "off,on", "pipelining": "off,on"}], show_switches
    ),
    "backward-error": Section(
        [BACKWARD | EVERY_ROW | {"dtype": dtype, "exact-forward": True} for dtype in ("f16", "bf16")], show_error
    ),
    "quantized": Section(
        [
            {"quantized": True, "length": 16384, "checked-rows": 64},
            {"quantized": "int8,int4", "head-dim": "64,128,256", "length": "4096,16384", "causal": "no,yes"},
        ],
        show_quantized,
    ),
    "cpu": Section(CPU_RUNS, lambda lines: compare(lines, ["flash"])),
    "cpu-backward": Section([BACKWARD | run for run in CPU_RUNS], lambda lines: compare(lines, ["flash"])),
}
GPU_SECTIONS = [name for name in SECTIONS if not name.startswith("cpu")]


def fill_kernel_cache(program: Path, runs: list[Options]) -> None:
    """Compiles on all cores, through tiny calls. A failure shows again in the timed run."""
    tiny = [
        run | {"batch": 1, "heads": 1, "checked-rows": 1} | ({"length": 64} if "length" in run else {}) for run in runs
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda run: own_lines(program, run), [run for run in tiny if run["device"] == "cuda"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all on the GPU")
    parser.add_argument("--level", help="the hardware level that flashweld is held to, such as mma")
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    parser.add_argument("--json", type=Path, help="a file that gets a line for each comparison with PyTorch")
    args = parser.parse_args()
    names = args.sections or GPU_SECTIONS
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}")
    if not args.flashweld.is_file():
        parser.error(f"there is no {args.flashweld}; run `cargo build --release`")
    if set(names) & set(GPU_SECTIONS):
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU, and only the cpu sections run without one")
        # A backward pass runs on its forward pass's stream, and a graph cannot capture the default one.
        torch.cuda.set_stream(torch.cuda.Stream())
    if args.level:
        os.environ["FLASHWELD_CUDA_LEVEL"] = args.level
    torch.manual_seed(0)
    torch.set_num_threads(CPU_THREADS)

    on_gpu: Options = {"device": "cuda"}
    runs = {name: [on_gpu | run for run in SECTIONS[name].runs] for name in names}
    fill_kernel_cache(args.flashweld.resolve(), [run for name in names for run in runs[name]])
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    failed = False
    for name in names:
        lines = []
        for run in runs[name]:
            measured, failure = own_lines(args.flashweld.resolve(), run)
            lines += measured
            if failure:
                failed = True
                print(f"error: flashweld {failure}", file=sys.stderr)
        if lines:
            print(f"\n{name}, on {lines[0]['device']}")
            SECTIONS[name].show(lines)
        for line in (line for line in lines if line.get("peers")):
            (rate, backend), section = max(line["peers"]), f"attention {name}"
            Result(section, label(line), line["tflop_per_s"], rate, backend, "TFLOP/s").append_to(args.json)
    sys.exit(failed)


if __name__ == "__main__":
    main()
