"""The engine, which runs a whole model on flashweld's kernels."""

import os
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import _native
from ._launch import open_device, open_gpu

Ending = Literal["finished", "stop", "max_tokens", "context"]


class Request(NamedTuple):
    messages: list[tuple[str, str]]
    text: str
    raw: bool
    max_tokens: int
    stops: list[str]
    sampling: tuple[float, int, float, float, int]
    kv: str
    context: int | None


class Answer(str):
    """What a model wrote, with why it ends there, and its tokens and the prompt's."""

    ending: Ending
    prompt_tokens: int
    tokens: int


def _best_device(threads: int | None) -> _native.Device:
    try:
        gpu = open_gpu(0)
    except RuntimeError as error:
        warnings.warn(f"the model runs on the CPU: {error}", stacklevel=3)
        gpu = None
    return gpu or open_device("cpu", threads)


def _message(message: Mapping[str, str]) -> tuple[str, str]:
    if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
        raise ValueError(f"a message must have a `role`, a `content` and nothing else, unlike {message!r}")
    return message["role"], message["content"]


class Model:
    """A GGUF file, a folder of safetensors or a Hugging Face id, which is downloaded if need be.

    `quantize` is q4_0, q4_1, q5_0, q5_1, q8_0, q4_k_m, q5_k_m or q6_k. `device` is by default an NVIDIA GPU if one
    works. `kv` is the format of the cache, as for `KVCache`, and `context` the most tokens of prompt and answer.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        quantize: str | None = None,
        device: Any = None,
        threads: int | None = None,
        kv: str = "f16",
        context: int | None = None,
    ) -> None:
        opened = _best_device(threads) if device is None else open_device(str(device), threads)
        self._model = _native.Model(opened, Path(name), quantize)
        self.device, self.kv, self.context = str(opened), kv, context

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, str]],
        *,
        max_tokens: int = 4096,
        stop: str | Sequence[str] = (),
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        raw: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> Answer:
        """Answers a question, or messages with a `role` and a `content`. `on_text` gets the answer as it grows.

        A model with no chat template continues a string, and so does any with `raw`, where the control tokens that it
        spells are real ones. A `temperature` of 0 takes the likeliest token.
        """
        if not prompt:
            raise ValueError("`prompt` is empty")
        if isinstance(prompt, str):
            messages, text = [("user", prompt)] if self._model.has_chat_template and not raw else [], prompt
        else:
            messages, text = [_message(message) for message in prompt], ""
        seed = secrets.randbits(32) if seed is None else seed
        for name, count in [("max_tokens", max_tokens), ("top_k", top_k), ("seed", seed)]:
            if count < 0:
                raise ValueError(f"`{name}` cannot be negative, as {count} is")
        stops, sampling = [stop] if isinstance(stop, str) else list(stop), (temperature, top_k, top_p, min_p, seed)
        request = Request(messages, text, raw, max_tokens, stops, sampling, self.kv, self.context)
        text, ending, prompt_tokens, tokens = self._model.generate(request, on_text)
        answer = Answer(text)
        answer.ending, answer.prompt_tokens, answer.tokens = ending, prompt_tokens, tokens
        return answer
