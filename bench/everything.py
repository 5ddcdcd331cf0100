"""Times flashweld beside its peers through each interface, and ends with the worst ratios."""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engines import Engines, Pair
from results import Result, read_results
from synthetic_gguf import MIXES, MODELS, write

ROOT = Path(__file__).resolve().parent.parent
BLOCKS_OF_32 = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"]
WEIGHT_TYPES = ["f32", "f16", "bf16", *BLOCKS_OF_32, "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]
WORST = 12


class File(NamedTuple):
    """A synthetic model, perhaps with only its first layers."""

    model: str
    mix: str
    layers: int | None = None

    def __str__(self) -> str:
        return f"{self.model} {self.mix.upper()}" + (f" ({self.layers} layers)" if self.layers else "")

    def path(self, folder: Path) -> Path:
        return folder / f"{self.model}-{self.mix}-{self.layers or 'all'}.gguf"

    def write(self, folder: Path) -> None:
        if not self.path(folder).exists():
            model, partial = MODELS[self.model], self.path(folder).with_suffix(".partial")
            write(partial, model._replace(layers=self.layers or model.layers), MIXES[self.mix])
            partial.rename(self.path(folder))


@dataclass(frozen=True)
class Test:
    file: File
    measure: Callable[[Engines, Path], Iterable[Pair]]
    unit: str = "tokens/s"


def tokens(file: File, prompts: list[int], steps: int) -> Test:
    return Test(file, lambda engines, path: engines.tokens(path, prompts, steps))


def variants(file: File, steps: int, depth: int, *options: str) -> Test:
    return Test(file, lambda engines, path: engines.variants(path, steps, depth, options))


def batches(file: File, *counts: int) -> Test:
    return Test(file, lambda engines, path: engines.batches(path, counts))


def tokenize(engines: Engines, model: Path, megabytes: int) -> Iterator[Pair]:
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(1, 10))) for _ in range(20_000)]
    with tempfile.NamedTemporaryFile("w") as text:
        size = megabytes * 1_000_000
        print(" ".join(draw.choices(words, k=size // 5))[:size], end="", file=text, flush=True)
        yield from engines.tokenize(model, Path(text.name))


EIGHT, EIGHT_K, ONE, ONE_K = (File(model, mix) for model in ("llama-8b", "llama-1b") for mix in ("q4_0", "q4_k_m"))
# Few layers, since filling a long cache takes minutes.
SHALLOW = File("llama-8b", "q4_0", 4)
SHAPES = [File("qwen-0.5b", "q4_0"), File("llama-3b", "q4_k_m"), File("qwen-14b", "q4_k_m", 12)]
CACHES, SAMPLED = ("--kv f16", "--kv tq4"), "--temperature 0.8"
SAMPLING = SAMPLED, f"{SAMPLED} --top-k 0 --min-p 0 --top-p 0.95"
LOADING = [Test(file, Engines.first_token, "s") for file in (EIGHT_K, ONE)]

# What each back end is timed on beside llama.cpp.
MODEL_SECTIONS: dict[str, dict[str, list[Test]]] = {
    "cuda": {
        "models": [
            *(tokens(file, [512], 128) for file in (EIGHT, EIGHT_K, File("qwen-7b", "q4_0"), ONE)),
            tokens(EIGHT, [4096], 0),
            batches(EIGHT, 8, 32),
            variants(EIGHT, 64, 32_768, *CACHES),
        ],
        "shapes": [tokens(file, [512], 128) for file in (*SHAPES, File("llama-70b", "q4_k_m", 8))],
        "lengths": [tokens(ONE_K, [2, 7, 33, 101, 777, 2049], 0), batches(ONE_K, 2, 5, 64)],
        "depths": [variants(SHALLOW, 64, depth, *CACHES) for depth in (0, 1000, 13_107, 131_000)],
        "sampling": [variants(ONE, 128, 0, *SAMPLING)],
        "loading": LOADING,
    },
    "vulkan": {
        "models": [tokens(EIGHT, [512], 128), tokens(EIGHT_K, [512], 128), variants(SHALLOW, 64, 32_768, *CACHES)],
        "shapes": [tokens(SHAPES[0], [512], 128), tokens(ONE_K, [7, 33, 777], 128)],
    },
    "cpu": {
        "models": [tokens(ONE, [512], 32), tokens(ONE_K, [512], 32)],
        "shapes": [tokens(file, [128], 16) for file in SHAPES],
        "lengths": [tokens(ONE_K, [2, 7, 33], 0), batches(ONE_K, 8), variants(ONE, 16, 2048, *CACHES)],
        "sampling": [variants(ONE, 32, 0, *SAMPLING)],
        "loading": [Test(file, Engines.first_token, "s") for file in (ONE_K, ONE)],
        "tokenizing": [Test(ONE, lambda engines, path: tokenize(engines, path, 1), "s")],
    },
}
# Types, rows, columns and token counts.
MATMULS = {
    "matmul": [(["q4_0", "q4_k"], 4096, 14_336, [1, 2, 8, 16, 64, 512, 2048])],
    "types": [(WEIGHT_TYPES, 5000, 5120, [1, 13, 300])],
}
# The scripts that time PyTorch, by their arguments.
SCRIPTS = {
    "cuda": {
        "attention": "attention.py grid wide backward backward-wide",
        "decode": "decode.py",
        "python": "package.py tiny large linear cache varlen",
    },
    "vulkan": {},
    "cpu": {"attention": "attention.py cpu cpu-backward", "python": "package.py tiny"},
}


def section_names(device: str) -> list[str]:
    names = [*MODEL_SECTIONS[device], *SCRIPTS[device]]
    return names + list(MATMULS) * (device == "cuda") + ["candle"] * (device != "vulkan")


def run_section(name: str, engines: Engines, args: argparse.Namespace) -> None:
    def report(pairs: Iterable[Pair], prefix: str, unit: str) -> None:
        for work, own, peer in pairs:
            result = Result(f"{args.device} {name}", prefix + work, own, peer, "llama.cpp", unit)
            result.append_to(args.results)
            print(result, flush=True)

    if name in MATMULS:
        for shape in MATMULS[name]:
            report(engines.matmul(*shape), "", "µs")
    elif name == "candle":
        with args.results.open("a") as file:
            subprocess.run([args.candle, "--json"], stdout=file, check=True)
    elif name in SCRIPTS[args.device]:
        script, *sections = SCRIPTS[args.device][name].split()
        options = ["--flashweld", args.flashweld, "--json", args.results]
        subprocess.run([sys.executable, ROOT / "bench" / script, *sections, *options], check=True)
    else:
        for test in MODEL_SECTIONS[args.device][name]:
            report(test.measure(engines, test.file.path(args.models)), f"{test.file} ", test.unit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="default: all that the device has")
    parser.add_argument("--device", choices=MODEL_SECTIONS, required=True)
    parser.add_argument("--results", type=Path, required=True, help="a file that gets a line of JSON for each figure")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=1, help="turns that each engine takes; the medians count")
    parser.add_argument("--models", type=Path, default=ROOT / ".tools/models", help="where the models are written")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs; default: build-llama-cpp's")
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    parser.add_argument("--candle", type=Path, default=ROOT / "target/release/examples/bench")
    args = parser.parse_args()
    names = args.sections or section_names(args.device)
    if unknown := [name for name in names if name not in section_names(args.device)]:
        parser.error(f"{args.device} has no section {unknown[0]}, only {', '.join(section_names(args.device))}")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    llama = args.llama or ROOT / f".tools/llama-{args.device}/bin"
    engines = Engines(args.flashweld, llama, args.device, args.threads, args.rounds)

    args.results.touch()
    args.models.mkdir(parents=True, exist_ok=True)
    files = {test.file for name in names for test in MODEL_SECTIONS[args.device].get(name, [])}
    with ProcessPoolExecutor() as pool:
        list(pool.map(File.write, files, [args.models] * len(files)))

    failed = []
    for name in names:
        try:
            run_section(name, engines, args)
        except FileNotFoundError as error:
            failed.append(name)
            print(f"error: there is no {error.filename}; bench/README.md says how to build it", file=sys.stderr)
        except subprocess.CalledProcessError as error:
            failed.append(name)
            print(f"{(error.stderr or '')[-500:]}error: {' '.join(map(str, error.cmd))} failed", file=sys.stderr)
    print(f"\nThe lowest ratios in {args.results}")
    print(*sorted(read_results(args.results), key=lambda result: result.ratio)[:WORST], sep="\n")
    if failed:
        sys.exit(f"error: these sections did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
