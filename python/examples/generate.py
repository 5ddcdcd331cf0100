"""Streams an answer from flashweld's own engine. It needs no PyTorch."""

import flashweld

model = flashweld.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
answer = model.generate("Why is the sky blue?", max_tokens=64, on_text=lambda text: print(text, end="", flush=True))
print(f"\n{answer.tokens} tokens on {model.device}")
