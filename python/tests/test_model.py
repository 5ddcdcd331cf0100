import signal

import pytest
import torch
from flashweld import Model
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "What is the capital of France?"}]

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def model():
    return Model(SMOL, quantize="q8_0")


def test_greedy_text_is_that_of_transformers(device):
    tokenizer, peer = AutoTokenizer.from_pretrained(SMOL), AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    ids = peer.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    pieces = []
    answer = Model(SMOL, device=device).generate(CHAT, temperature=0, max_tokens=20, on_text=pieces.append)
    assert answer == "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=True)
    assert (answer.prompt_tokens, answer.tokens) == (inputs["input_ids"].shape[1], len(ids))


def test_limits_and_seeds(model):
    counted = model.generate("1, 2, 3, 4,", raw=True, temperature=0, stop=" 7")
    assert (counted, counted.ending) == (" 5, 6,", "stop")
    stories = [model.generate("Tell a story.", temperature=1.5, seed=seed, max_tokens=12) for seed in (1, 1, 2)]
    assert stories[0] == stories[1] != stories[2] and stories[0].ending == "max_tokens"


def test_ctrl_c_ends_an_answer(model, request):
    # A background job starts with the signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with pytest.raises(KeyboardInterrupt):
        model.generate("1, 2, 3, 4,", raw=True, temperature=0, on_text=lambda _: signal.raise_signal(signal.SIGINT))
    assert "Paris" in model.generate(CHAT, temperature=0)


def test_a_refusal_names_the_cause(model, tmp_path):
    (path := tmp_path / "empty.gguf").touch()
    with pytest.raises(ValueError, match="is empty"):
        Model(path)
    with pytest.raises(OSError, match="missing.gguf"):
        Model(tmp_path / "missing.gguf")
    with pytest.raises(ValueError, match="top-p"):
        model.generate("Hello", top_p=2)
    with pytest.raises(ValueError, match="a message must have"):
        model.generate([{"content": "Hello"}])
    with pytest.raises(ValueError, match="`raw` takes a string"):
        model.generate(CHAT, raw=True)
