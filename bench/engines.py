"""Runs the same work in llama.cpp's programs and in the `flashweld` command."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROMPT = "Why is the sky blue? Please explain it in a few short sentences."
# The prompt and the answer of each sequence of a batch.
BATCHED = 128, 64
# The runs of a test in one process, as in `flashweld bench model`.
REPEATS = 3

# What is compared, and flashweld's and llama.cpp's figure.
Pair = tuple[str, float, float]


def output_of(command: Sequence[object], text: str = "") -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout


def json_lines(command: Sequence[object]) -> list[Any]:
    return [json.loads(line) for line in output_of(command).splitlines() if line.startswith("{")]


def seconds_to_output(command: Sequence[object], source: Path = Path("/dev/null")) -> float:
    words = [str(word) for word in command]
    start = time.perf_counter()
    with (
        source.open("rb") as stdin,
        subprocess.Popen(words, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run,
    ):
        assert run.stdout
        run.stdout.read(1)
        seconds = time.perf_counter() - start
        run.stdout.read()
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, words)
    return seconds


def commas(values: Sequence[object]) -> str:
    return ",".join(map(str, values))


@dataclass(frozen=True)
class Engines:
    flashweld: Path
    llama_folder: Path
    device: str
    threads: int
    rounds: int

    def own(self, *words: object) -> list[object]:
        return [self.flashweld, *words, "--device", self.device, "--threads", self.threads]

    def peer(self, program: str, model: Path, *words: object) -> list[object]:
        placement = ["-dev", "none"] if self.device == "cpu" else ["-ngl", 999, "-fa", 1]
        return [self.llama_folder / program, "-m", model, "-t", self.threads, *placement, *words]

    def in_turns(self, turn: Callable[[], list[Pair]]) -> Iterator[Pair]:
        """The medians of the rounds. Taking turns spreads a drifting clock or a busy neighbour over both engines."""
        for pairs in zip(*(turn() for _ in range(self.rounds)), strict=True):
            names, own, peer = zip(*pairs, strict=True)
            yield names[0], statistics.median(own), statistics.median(peer)

    def own_rates(self, model: Path, *options: object) -> dict[str, float]:
        lines = json_lines(self.own("bench", "model", model, *options, "--json"))
        return {line["test"]: line["tokens_per_s"] for line in lines}

    def peer_rates(self, model: Path, *options: object) -> dict[str, float]:
        """The best rate of each test, over any settings that the options list."""
        rates: dict[str, float] = {}
        for line in json_lines(self.peer("llama-bench", model, *options, "-r", REPEATS, "-o", "jsonl")):
            if self.device != "cpu" and not line["gpu_info"]:
                raise SystemExit(f"error: llama-bench in {self.llama_folder} found no GPU, and ran on the CPU")
            test = f"pp{line['n_prompt']}" if line["n_prompt"] else f"tg{line['n_gen']}"
            rates[test] = max(rates.get(test, 0), statistics.median(line["samples_ts"]))
        return rates

    def tokens(self, model: Path, prompts: Sequence[int], steps: int) -> Iterator[Pair]:
        """Tokens a second in each prompt, and in generation. llama.cpp gets the better of its chunks and ours."""
        chunks = "512,2048" if max(prompts) > 512 else 512

        def turn() -> list[Pair]:
            peer = self.peer_rates(model, "-p", commas(prompts), "-n", steps, "-ub", chunks)
            own = self.own_rates(model, "-p", prompts[0], "-n", steps)
            for prompt in prompts[1:]:
                own |= self.own_rates(model, "-p", prompt, "-n", 0)
            return [(test, rate, peer[test]) for test, rate in own.items()]

        return self.in_turns(turn)

    def variants(self, model: Path, steps: int, depth: int, variants: Sequence[str]) -> Iterator[Pair]:
        """Generation with each variant's options, beside llama.cpp's with its fastest cache, f16, and no sampling."""

        def turn() -> list[Pair]:
            test, name = ["-p", 0, "-n", steps], f"tg{steps}" + f" after {depth:,}" * (depth > 0)
            (peer,) = self.peer_rates(model, *test, "-d", depth, "-ub", 2048).values()
            own = (self.own_rates(model, *test, "--depth", depth, *variant.split()) for variant in variants)
            pairs = zip(variants, own, strict=True)
            return [(f"{name}, {variant}", rates[f"tg{steps}"], peer) for variant, rates in pairs]

        return self.in_turns(turn)

    def batches(self, model: Path, counts: Sequence[int]) -> Iterator[Pair]:
        def turn() -> list[Pair]:
            prompt, steps = BATCHED
            sizes = ["-c", 512 * max(counts), "-npp", prompt, "-ntg", steps, "-npl", commas([*counts] * REPEATS)]
            lines = json_lines(self.peer("llama-batched-bench", model, *sizes, "--output-format", "jsonl"))
            return [
                (
                    f"{count} sequences",
                    self.own_rates(model, "--sequences", count, "-p", prompt, "-n", steps)[f"tg{steps}"],
                    statistics.median(line["speed_tg"] for line in lines if line["pl"] == count),
                )
                for count in counts
            ]

        return self.in_turns(turn)

    def first_token(self, model: Path) -> Iterator[Pair]:
        """Seconds from the start of the process, with the file in the page cache and the kernels compiled."""
        tokens = len(output_of([self.flashweld, "tokenize", model, "--ids"], PROMPT).split())
        own = self.own("run", model, PROMPT, "--raw", "-n", 1)
        peer = self.peer("llama-bench", model, "-p", tokens, "-n", 0, "-r", 1, "--no-warmup", "-o", "jsonl")
        seconds_to_output(own)
        return self.in_turns(lambda: [("first token", seconds_to_output(own), seconds_to_output(peer))])

    def tokenize(self, model: Path, text: Path) -> Iterator[Pair]:
        """Seconds from the start of the process."""
        own = [self.flashweld, "tokenize", model, "--ids"]
        peer = [self.llama_folder / "llama-tokenize", "-m", model, "--stdin", "--ids", "--log-disable"]
        name = f"tokenizing {text.stat().st_size / 1e6:.0f} MB"
        return self.in_turns(lambda: [(name, seconds_to_output(own, text), seconds_to_output(peer, text))])

    def matmul(self, types: Sequence[str], rows: int, columns: int, tokens: Sequence[int]) -> Iterator[Pair]:
        """Microseconds, in one round."""
        shape = ["--type", commas(types), "--rows", rows, "--columns", columns, "--tokens", commas(tokens)]
        own = iter(json_lines(self.own("bench", "matmul", *shape, "--no-baselines", "--json")))
        for kind in types:
            for line in json_lines([self.llama_folder / "ggml-matmul", kind, rows, columns, *tokens]):
                yield f"{kind} {rows} × {columns}, N={line['tokens']}", next(own)["us"], line["us"]
