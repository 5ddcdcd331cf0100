"""Times llama.cpp and flashweld from the start of the process to the first token, with the file in the page cache.

llama.cpp's time is that of `llama-bench` to load the file and process the prompt once, with no warm-up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROMPT = "Why is the sky blue? Please explain it in a few short sentences."


def seconds_to_output(command: list[object]) -> float:
    start = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout
        run.stdout.read(1)
        seconds = time.perf_counter() - start
        run.stdout.read()
    if run.returncode:
        sys.exit(f"error: this failed: {' '.join(map(str, command))}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files with a tokenizer")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each engine takes after its first")
    parser.add_argument("--repeats", type=int, default=1, help="runs in a row in each turn, of which the last counts")
    parser.add_argument("--llama-bench", type=Path, help="default: the one that build-llama-cpp made")
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    args = parser.parse_args()

    llama_bench = args.llama_bench or ROOT / f".tools/llama-{args.device}/bin/llama-bench"
    placement = ["-ngl", 999, "-fa", "on"] if args.device == "cuda" else ["-ngl", 0]
    print(f"| seconds on {args.device}: median (range) | llama.cpp | flashweld | its first run |\n|---|---|---|---|")
    for model in args.models:
        tokenize = [args.flashweld, "tokenize", model, "--ids"]
        tokens = len(
            subprocess.run(tokenize, input=PROMPT, text=True, stdout=subprocess.PIPE, check=True).stdout.split()
        )
        peer = [llama_bench, "-m", model, "-p", tokens, "-n", 0, "-r", 1, "--no-warmup", "-o", "jsonl", *placement]
        own = [args.flashweld, "run", model, PROMPT, "--raw", "-n", 1, "--device", args.device]
        # The first turn fills the page cache, and compiles kernels.
        commands = [[*command, "--threads", args.threads] for command in (peer, own)]
        turns = [[seconds_to_output(command) for command in commands]]
        for _ in range(args.rounds):
            turns.append([[seconds_to_output(command) for _ in range(args.repeats)][-1] for command in commands])
        cells = [
            f"{statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})"
            for each in zip(*turns[1:], strict=True)
        ]
        print(f"| {model.name}, {tokens} tokens | {' | '.join(cells)} | {turns[0][1]:.3f} |", flush=True)


if __name__ == "__main__":
    main()
