"""Generates with flashweld's attention and a 4-bit KV cache."""

import inspect
from typing import Any

import torch
from flashweld.transformers import CompressedCache
from transformers import AutoModelForCausalLM, AutoTokenizer

name, device = "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda" if torch.cuda.is_available() else "cpu"
model: Any = AutoModelForCausalLM.from_pretrained(name, attn_implementation="flashweld")
tokenizer: Any = AutoTokenizer.from_pretrained(name)

chat = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
# Newer releases of transformers have renamed the argument.
argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
cache = {argument: CompressedCache(model.config, "tq4")}
ids = model.to(device).generate(**inputs, **cache, max_new_tokens=48, do_sample=False)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
