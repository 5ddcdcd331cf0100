"""Stresses flashweld on one device, and prints a table. It exits with 1 if any row failed. It needs Linux."""

import argparse
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Cases of `flashweld check` that compile a few kernels, each larger than the limit on a file.
CACHED_CASES = "runtime:"
FILE_LIMIT = 1000
PARTIAL_FILES = ".partial-*"
AN_HOUR = 3600
LEAST_BUSY_SHARE = 0.35

Row = tuple[bool, str]


def limit_files(process: subprocess.Popen[str]) -> None:
    """Has the system kill a process, which has only just started, in the middle of its first large write."""
    resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (FILE_LIMIT, FILE_LIMIT))


class Stress:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model = [args.model] if args.model else ["--synthetic", "llama-1b:q4_0"]

    def start(self, *words: object, cache: Path | None = None) -> subprocess.Popen[str]:
        command = [str(word) for word in (self.args.flashweld, *words, "--device", self.args.device)]
        # NVIDIA's own cache would be the first to pass a limit on files.
        environment = os.environ | ({"FLASHWELD_CACHE": str(cache), "CUDA_CACHE_DISABLE": "1"} if cache else {})
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)

    def finish(self, process: subprocess.Popen[str]) -> tuple[list[str], str]:
        """The lines of its output, and why it failed if it did."""
        try:
            output, errors = process.communicate(timeout=self.args.timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.communicate()[0].splitlines(), f"did not end in {self.args.timeout} s"
        reason = " ".join(errors.splitlines()[-3:])[-300:]
        return output.splitlines(), f"status {process.returncode}: {reason}" if process.returncode else ""

    def check(self, part: str, *options: object) -> Iterator[Row]:
        lines, failure = self.finish(self.start("check", "stress", *self.model, "--only", part, *options))
        yield from ((line.startswith("ok"), line.split(maxsplit=1)[1]) for line in lines)
        if failure:
            yield False, f"{part}: {failure}"

    def tokens(self) -> Iterator[Row]:
        return self.check("tokens", "--tokens", self.args.tokens)

    def threads(self) -> Iterator[Row]:
        yield from self.check("threads")
        lines, failure = self.finish(self.start("check", "--filter", "several threads"))
        yield not failure, f"threads: one plan on several streams: {failure or lines[-1]}"

    def limit(self) -> Iterator[Row]:
        return self.check("memory", "--layers", 2)

    def fill(self) -> Iterator[Row]:
        return self.check("memory", "--layers", 2, "--fill")

    def cache(self) -> Iterator[Row]:
        def start(cache: Path) -> subprocess.Popen[str]:
            return self.start("check", "--filter", CACHED_CASES, cache=cache)

        with tempfile.TemporaryDirectory() as root:
            shared, broken = Path(root, "shared"), Path(root, "broken")
            *pair, victim = start(shared), start(shared), start(broken)
            limit_files(victim)
            failure = " ".join(self.finish(process)[1] for process in pair).strip()
            entries, partial = (len(list(shared.glob(f"kernels/{name}"))) for name in ("[0-9a-f]*", PARTIAL_FILES))
            finding = f"cache: two processes at once left {entries} entries and {partial} partial files {failure}"
            yield not failure and entries > 0 and partial == 0, finding

            self.finish(victim)
            left = list(broken.rglob(PARTIAL_FILES))
            for path in left:
                os.utime(path, (time.time() - AN_HOUR,) * 2)
            failure, kept = self.finish(start(broken))[1], list(broken.rglob(PARTIAL_FILES))
            was_cut = victim.returncode == -signal.SIGXFSZ and len(left) > 0
            finding = f"a kill in a write (status {victim.returncode}) left {len(left)} partial files"
            yield was_cut and not failure and not kept, f"cache: {finding}, and a later run {len(kept)} {failure}"

    def rates(self) -> dict[str, float]:
        lines, failure = self.finish(self.start("bench", "model", *self.model, "-p", 128, "-n", 32, "--json"))
        if failure:
            sys.exit(f"error: the benchmark failed with {failure}")
        return {test["test"]: statistics.harmonic_mean(test["samples"]) for test in map(json.loads, lines)}

    def busy(self) -> Iterator[Row]:
        idle = self.rates()
        with subprocess.Popen([sys.executable, "-uc", "print()\nwhile True: pass"], stdout=subprocess.PIPE) as spinner:
            try:
                assert spinner.stdout
                spinner.stdout.readline()
                os.sched_setaffinity(spinner.pid, {max(os.sched_getaffinity(0))})
                busy = self.rates()
            finally:
                spinner.kill()
        for test, rate in idle.items():
            share = busy[test] / rate
            finding = f"{busy[test]:.1f} tokens/s with one core taken, {int(100 * share)}% of {rate:.1f}"
            yield share >= LEAST_BUSY_SHARE, f"busy: {test} at {finding}"


# Only CUDA keeps kernels on disk. `fill` takes all of a GPU's memory for some seconds.
PARTS = {
    "cpu": ["threads", "tokens", "limit", "busy"],
    "cuda": ["threads", "tokens", "cache", "fill"],
    "vulkan": ["threads", "tokens", "fill"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=PARTS, required=True)
    parser.add_argument("--flashweld", default=ROOT / "target/release/flashweld")
    parser.add_argument("--model", type=Path, help="default: llama-1b with random weights, which is slow on a CPU")
    parser.add_argument("--tokens", type=int, default=100_000, help="the length of the long run")
    parser.add_argument("--only", nargs="+", choices=sorted({part for parts in PARTS.values() for part in parts}))
    parser.add_argument("--timeout", type=int, help="seconds for each command")
    args = parser.parse_args()

    stress, verdicts = Stress(args), []
    print(f"| part | on {args.device} | s | finding |\n|---|---|---|---|")
    for part in args.only or PARTS[args.device]:
        start = time.perf_counter()
        for passed, finding in getattr(stress, part)():
            seconds, finding = time.perf_counter() - start, finding.split(": ", 1)[1].strip()
            print(f"| {part} | {'ok' if passed else 'FAIL'} | {seconds:.1f} | {finding} |", flush=True)
            verdicts.append(passed)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
