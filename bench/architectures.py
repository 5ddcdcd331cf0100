"""Compares flashweld's logits with those of transformers, on a small random model of each architecture and scaling.

Each model is read from its safetensors, and from the GGUF file that llama.cpp's converter makes of it. First build:

    cargo build --release -p flashweld-llm --example logits
"""

import argparse
import copy
import logging
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece  # type: ignore[import-not-found, unused-ignore]
import torch  # type: ignore[import-not-found, unused-ignore]
import transformers  # type: ignore[import-not-found, unused-ignore]

VOCABULARY = 320
TOKENS = 160
# The cache is f16, whose rounding step is 0.05%, and each layer adds to that.
TOLERANCE = 3e-3

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TUNED_YARN = YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3}
GEMMA = {"num_hidden_layers": 7, "num_key_value_heads": 1, "sliding_window": 40}
WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}

# Each model's type and settings.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"head_dim": 80}),
    "llama, tied, linear": ("llama", {"tie_word_embeddings": True, "rope_scaling": LINEAR}),
    "llama, Llama 3": ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3}),
    "llama, YaRN": ("llama", {"rope_scaling": YARN}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, window": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {}),
    "qwen2, YaRN": ("qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3, tuned YaRN": ("qwen3", {"rope_scaling": TUNED_YARN}),
    "qwen3, window": ("qwen3", WINDOWED),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3, multimodal, linear": ("gemma3", GEMMA | {"rope_scaling": LINEAR}),
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def random_model(model_type: str, settings: dict[str, Any]) -> Any:
    settings = copy.deepcopy(SIZES | settings)
    if model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, weights in model.named_parameters():
        if name.endswith("bias"):
            weights.uniform_(-0.5, 0.5)
        elif "norm" in name:
            weights.add_(torch.rand_like(weights) - 0.5)
        else:
            weights.normal_(std=weights.shape[-1] ** -0.5)
    return model.eval()


def train_tokenizer(prefix: Path) -> Path:
    """The converter wants one, though only ids are compared."""
    sentencepiece.SentencePieceTrainer.train(
        input=__file__,
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        character_coverage=0.98,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


def convert(converter: Path, folder: Path) -> Path:
    """Runs the converter in this process, which has already imported torch."""
    gguf = folder.with_suffix(".gguf")
    sys.argv = [str(converter), str(folder), "--outtype", "f32", "--outfile", str(gguf)]
    runpy.run_path(str(converter), run_name="__main__")
    return gguf


def error_of(program: Path, model: Path, ids: Any, expected: Any) -> float:
    """The relative error of the worst token's logits."""
    written = subprocess.run([program, model, *map(str, ids.tolist())], stdout=subprocess.PIPE, check=True).stdout
    logits = torch.frombuffer(bytearray(written), dtype=torch.float32).view(expected.shape)
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--program", type=Path, default=Path("target/release/examples/logits"))
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the models")
    args = parser.parse_args()
    sys.path.insert(0, str(args.converter.parent))
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    errors = []
    print("| model | safetensors | GGUF |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = train_tokenizer(Path(scratch, "tokenizer"))
        for name, (model_type, settings) in MODELS.items():
            model, ids = random_model(model_type, settings), torch.randint(VOCABULARY, (TOKENS,))
            expected = model(ids[None]).logits[0]
            folder = (args.keep or Path(scratch)) / name.replace(",", "").replace(" ", "-")
            model.save_pretrained(folder, max_shard_size="4MB")
            shutil.copy(tokenizer, folder)
            # The converter drops the window of all but Gemma, so their files are the same model only within it.
            known = TOKENS if "gemma" in model_type else settings.get("sliding_window") or TOKENS
            errors += [
                error_of(args.program, folder, ids, expected),
                error_of(args.program, convert(args.converter, folder), ids[:known], expected[:known]),
            ]
            print(f"| {name} | {errors[-2]:.3%} | {errors[-1]:.3%} |", flush=True)
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"an error is above {TOLERANCE:.1%}")


if __name__ == "__main__":
    main()
