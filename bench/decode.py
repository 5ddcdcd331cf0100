"""Times decode attention over each cache format, beside cuDNN over bf16 keys."""

import argparse
from pathlib import Path

import torch
from attention import ROOT, median_seconds
from engines import commas, json_lines
from results import Result
from torch.nn.attention import SDPBackend, sdpa_kernel

KV_HEADS = 8
# Heads, their dimension, and the cached tokens.
SHAPES = [(32, 128, [128, 4096, 32_768, 131_072]), (16, 256, [32_768])]
# As in `flashweld bench decode`, so that no cache holds the keys.
ROTATED_BYTES, MOST_COPIES = 500_000_000, 256


def cudnn_microseconds(heads: int, dim: int, length: int) -> float:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    copies = min(ROTATED_BYTES // (4 * KV_HEADS * length * dim) + 1, MOST_COPIES)
    query, caches = random(1, heads, 1, dim), random(copies, 2, 1, KV_HEADS, length, dim)
    attend = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        seconds = median_seconds(lambda: [attend(query, k, v, enable_gqa=True) for k, v in caches], on_gpu=True)
    return 1e6 * seconds / copies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flashweld", type=Path, default=ROOT / "target/release/flashweld")
    parser.add_argument("--json", type=Path, help="a file that gets a line for each comparison")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    # A graph cannot capture the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    for heads, dim, lengths in SHAPES:
        peer = {length: cudnn_microseconds(heads, dim, length) for length in lengths}
        shape = ["--heads", heads, "--kv-heads", KV_HEADS, "--head-dim", dim, "--length", commas(lengths)]
        options = ["--device", "cuda", "--kv", "f16/tq8/tq4", "--no-baselines", "--json"]
        for line in json_lines([args.flashweld, "bench", "decode", *shape, *options]):
            work = f"{heads} heads of {dim}, {line['length']:,} keys, {line['kv']}"
            result = Result("decode attention", work, line["us"], peer[line["length"]], "cuDNN in bf16", "µs")
            result.append_to(args.json)
            print(result, flush=True)


if __name__ == "__main__":
    main()
