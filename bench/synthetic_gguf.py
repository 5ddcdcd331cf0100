"""Writes a GGUF file with a real model's shapes, random weights and a made-up tokenizer. It serves only for timing."""

import argparse
import functools
import itertools
import re
import string
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFWriter, TokenType
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray


class Model(NamedTuple):
    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    vocabulary: int


class Tensor(NamedTuple):
    name: str
    kind: Type
    shape: tuple[int, ...]

    def in_whole_blocks(self) -> "Tensor":
        """Q8_0 stands in for a type whose blocks do not divide the rows."""
        return self._replace(kind=Type.Q8_0) if self.shape[-1] % GGML_QUANT_SIZES[self.kind][0] else self

    def file_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.kind]
        return int(np.prod(self.shape)) // block_weights * block_bytes


class Mix(NamedTuple):
    """The types of most matrices, of V and down in the layers that get more bits, and of the output."""

    usual: Type
    sensitive: Type
    output: Type


MODELS = {
    "llama-1b": Model("llama", 16, 2048, 8192, 32, 8, 128_256),
    "llama-3b": Model("llama", 28, 3072, 8192, 24, 8, 128_256),
    "llama-8b": Model("llama", 32, 4096, 14_336, 32, 8, 128_256),
    "llama-70b": Model("llama", 80, 8192, 28_672, 64, 8, 128_256),
    "qwen-0.5b": Model("qwen2", 24, 896, 4864, 14, 2, 151_936),
    "qwen-7b": Model("qwen2", 28, 3584, 18_944, 28, 4, 152_064),
    "qwen-14b": Model("qwen2", 48, 5120, 13_824, 40, 8, 152_064),
}
MIXES = {
    "q4_0": Mix(Type.Q4_0, Type.Q4_0, Type.Q6_K),
    "q4_k_m": Mix(Type.Q4_K, Type.Q6_K, Type.Q6_K),
    "q8_0": Mix(Type.Q8_0, Type.Q8_0, Type.Q8_0),
}
WEIGHT_SIZE = 0.02
# The typical size of what each f16 scale of a random block multiplies, by the scale's index among the block's f16s.
CODE_SIZES = {Type.Q4_0: {0: 5}, Type.Q8_0: {0: 75}, Type.Q4_K: {0: 250, 1: 33}, Type.Q6_K: {104: 1400}}


def gets_more_bits(layer: int, layers: int) -> bool:
    """llama.cpp's rule for Q4_K_M: the first and last eighth of the layers, and every third one between."""
    eighth = layers // 8
    return not eighth <= layer < layers - eighth or (layer - eighth) % 3 == 2


def tensors(model: Model, mix: Mix) -> Iterator[Tensor]:
    hidden, kv_width = model.hidden, model.hidden // model.heads * model.kv_heads
    yield Tensor("token_embd.weight", mix.usual, (model.vocabulary, hidden))
    for layer in range(model.layers):
        prefix = f"blk.{layer}"
        sensitive = mix.sensitive if gets_more_bits(layer, model.layers) else mix.usual
        yield Tensor(f"{prefix}.attn_norm.weight", Type.F32, (hidden,))
        for name, kind, rows in ("q", mix.usual, hidden), ("k", mix.usual, kv_width), ("v", sensitive, kv_width):
            yield Tensor(f"{prefix}.attn_{name}.weight", kind, (rows, hidden))
            if model.architecture == "qwen2":
                yield Tensor(f"{prefix}.attn_{name}.bias", Type.F32, (rows,))
        yield Tensor(f"{prefix}.attn_output.weight", mix.usual, (hidden, hidden))
        yield Tensor(f"{prefix}.ffn_norm.weight", Type.F32, (hidden,))
        yield Tensor(f"{prefix}.ffn_gate.weight", mix.usual, (model.feed_forward, hidden))
        yield Tensor(f"{prefix}.ffn_up.weight", mix.usual, (model.feed_forward, hidden))
        yield Tensor(f"{prefix}.ffn_down.weight", sensitive, (hidden, model.feed_forward))
    yield Tensor("output_norm.weight", Type.F32, (hidden,))
    yield Tensor("output.weight", mix.output, (model.vocabulary, hidden))


@functools.cache
def random_data(tensor: Tensor) -> NDArray[Any]:
    random = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    if tensor.kind == Type.F32:
        return random.normal(0 if tensor.name.endswith("bias") else 1, 0.1, tensor.shape).astype(np.float32)
    halves = random.integers(1 << 16, size=tensor.file_bytes() // 2, dtype=np.uint16).view(np.float16)
    blocks = halves.reshape(-1, GGML_QUANT_SIZES[tensor.kind][1] // 2)
    # Random signs cancel the mean of the codes, which would otherwise grow from layer to layer.
    signs = random.choice([-1.0, 1.0], len(blocks))
    for index, code_size in CODE_SIZES[tensor.kind].items():
        blocks[:, index] = signs * WEIGHT_SIZE / code_size
    return blocks


def add_tokenizer(writer: GGUFWriter, size: int) -> None:
    """Byte-level BPE whose tokens are the bytes, runs of letters, and a control token. It takes a real one's time."""
    stand_ins = itertools.count(256)
    is_printable = [33 <= byte < 127 or byte > 160 and byte != 173 for byte in range(256)]
    tokens = [chr(byte if is_printable[byte] else next(stand_ins)) for byte in range(256)]
    letters = tokens[ord(" ")] + string.ascii_lowercase
    runs = ("".join(run) for length in (2, 3, 4) for run in itertools.product(letters, repeat=length))
    merged = list(itertools.islice(runs, size - len(tokens) - 1))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*tokens, *merged, "<|end_of_text|>"])
    writer.add_token_types([TokenType.NORMAL] * (size - 1) + [TokenType.CONTROL])
    writer.add_token_merges([f"{run[:cut]} {run[cut:]}" for run in merged for cut in range(1, len(run))])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


def write(path: Path, model: Model, mix: Mix) -> None:
    writer = GGUFWriter(path, model.architecture)
    add_tokenizer(writer, model.vocabulary)
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(1 << 17)
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_rope_dimension_count(model.hidden // model.heads)
    writer.add_rope_freq_base(500_000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    all_tensors = [tensor.in_whole_blocks() for tensor in tensors(model, mix)]
    for tensor in all_tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.file_bytes(), tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in all_tensors:
        # The layers repeat their weights, which makes no engine faster, and the file far quicker to write.
        writer.write_tensor_data(random_data(tensor._replace(name=re.sub(r"\d+", "", tensor.name))))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    write(args.path, MODELS[args.model], MIXES[args.mix])


if __name__ == "__main__":
    main()
