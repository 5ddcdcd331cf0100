"""Writes the queries, keys and values of every layer of SmolLM2-135M, for the `quantized_error` example.

The file is five little-endian u32s (layers, tokens, heads, KV heads, head dimension), and then each layer's Q, K and V
after RoPE, as f32 by token, head and dimension.
"""

import argparse
import struct
from pathlib import Path
from typing import Any

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text whose first tokens the model reads")
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8")).input_ids[: args.tokens]
    layers: list[list[torch.Tensor]] = []

    def record(_: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *__: Any, **___: Any) -> tuple[Any, None]:
        layers.append([operand[0].transpose(0, 1).contiguous() for operand in (q, k, v)])
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2), None

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="record"
    )
    with torch.no_grad():
        model.model(torch.tensor([ids]))

    (tokens, heads, dim), kv_heads = layers[0][0].shape, layers[0][1].shape[1]
    with args.output.open("wb") as file:
        file.write(struct.pack("<5I", len(layers), tokens, heads, kv_heads, dim))
        for operands in layers:
            file.writelines(operand.numpy().astype("<f4").tobytes() for operand in operands)


if __name__ == "__main__":
    main()
