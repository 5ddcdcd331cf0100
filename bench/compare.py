"""Times token generation in llama.cpp and in flashweld on the same GGUF files, and prints the ratio."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def only_result(command: list[object]) -> Any:
    """The one line of JSON that a benchmark prints."""
    try:
        finished = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True)
    except FileNotFoundError:
        sys.exit(f"error: there is no {command[0]}; bench/README.md says how to build it")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stderr}error: {command[0]} failed")
    return json.loads(finished.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-n", "--tokens", type=int, default=128, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each engine takes; the medians count")
    parser.add_argument("--llama-bench", type=Path, help="default: the one that build-llama-cpp made")
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    args = parser.parse_args()
    if min(args.threads, args.tokens, args.rounds) < 1:
        parser.error("--threads, --tokens and --rounds must be at least 1")

    test = ["-p", 0, "-n", args.tokens, "--threads", args.threads]
    llama_bench = args.llama_bench or ROOT / f".tools/llama-{args.device}/bin/llama-bench"
    placement = ["-ngl", 999, "-fa", "on"] if args.device == "cuda" else ["-ngl", 0]
    print(f"| tg{args.tokens} on {args.device}, tokens/s | llama.cpp | flashweld | ratio |\n|---|---|---|---|")
    for model in args.models:
        peer_rates, own_rates = [], []
        # Taking turns spreads a drifting clock or a busy neighbour over both.
        for _ in range(args.rounds):
            peer = only_result([llama_bench, "-m", model, *test, *placement, "-r", 3, "-o", "jsonl"])
            if args.device == "cuda" and not peer["gpu_info"]:
                sys.exit(f"error: {llama_bench} found no GPU, and ran on the CPU")
            peer_rates.append(statistics.median(peer["samples_ts"]))
            own = only_result([args.flashweld, "bench", "model", model, *test, "--device", args.device, "--json"])
            own_rates.append(own["tokens_per_s"])
        peer_rate, own_rate = statistics.median(peer_rates), statistics.median(own_rates)
        print(f"| {model.name} | {peer_rate:.1f} | {own_rate:.1f} | {own_rate / peer_rate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
