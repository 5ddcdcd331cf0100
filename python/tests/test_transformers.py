import copy
import inspect

import pytest
import torch
import transformers
from flashweld.transformers import CompressedCache
from reference import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Newer releases have renamed the argument.
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
SIZES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
SIZES |= {"bos_token_id": None, "initializer_range": 0.1}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 12, "num_local_experts": 2, "num_experts_per_tok": 1},
}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
UNUSUAL = {
    "gemma4_text": SHARING | {"vocab_size_per_layer_input": 100, "global_head_dim": 64},
    "diffllama": {},
}


def tiny_pair(family, device):
    """A random model with our attention, and its twin with transformers' plain one."""
    config = transformers.AutoConfig.for_model(family, **SIZES | (FAMILIES | UNUSUAL)[family])
    theirs = AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation("flashweld")
    assert ours.config._attn_implementation == "flashweld"
    return ours, theirs


def padded_batch(device, tokens=30):
    ids = torch.randint(1, 100, (3, tokens), device=device)
    mask = torch.arange(tokens, device=device) >= torch.tensor([[0], [7], [tokens - 2]], device=device)
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generated_logits(model, batch, **options):
    options |= {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**batch, **options).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_have_the_plain_logits_and_gradients(device, family):
    models, batch = tiny_pair(family, device), padded_batch(device)
    logits = [model(**batch).logits[batch["attention_mask"].bool()] for model in models]
    assert_close(*logits, tolerance=1e-4)
    for each in logits:
        each.square().mean().backward()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_close(ours.grad, theirs.grad, tolerance=1e-4, floor=1e-3)
    assert_close(*(generated_logits(model, batch) for model in models), tolerance=1e-4)


def test_an_encoder_decoder_with_a_position_bias_has_the_plain_logits():
    config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    batch, logits = padded_batch("cpu"), []
    for name in ("flashweld", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        logits.append(model(**batch, decoder_input_ids=batch["input_ids"][:, -5:]).logits)
    assert_close(*logits, tolerance=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_compressed_cache_follows_padding_and_windows(device, family):
    (ours, theirs), batch = tiny_pair(family, device), padded_batch(device, 125)
    cache = CompressedCache(ours.config, "f16", context=256)
    found = generated_logits(ours, batch, **{CACHE: cache})
    assert_close(found, generated_logits(theirs, batch), tolerance=5e-3)
    assert cache.get_seq_length() == 125 + 7


def test_the_compressed_cache_follows_beams(device):
    (ours, theirs), batch = tiny_pair("llama", device), padded_batch(device, 60)
    options = {"num_beams": 2, "max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
    found = ours.generate(**batch, **options, **{CACHE: CompressedCache(ours.config, "f16")})
    expected = theirs.generate(**batch, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.sequences_scores, expected.sequences_scores, tolerance=1e-3)


@torch.no_grad()
def test_the_compressed_cache_grows_and_is_cropped(device):
    (ours, theirs), ids = tiny_pair("llama", device), torch.randint(100, (1, 400), device=device)
    cache = CompressedCache(ours.config, "tq8")
    for start in range(0, 400, 100):
        ours(ids[:, start : start + 100], **{CACHE: cache})
    cache.crop(-10)
    assert_close(ours(ids[:, -10:], **{CACHE: cache}).logits, theirs(ids).logits[:, -10:], tolerance=0.03)


@torch.no_grad()
def test_what_cannot_be_done_is_refused():
    (ours, theirs), ids = tiny_pair("llama", "cpu"), torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(ValueError, match="needs attn_implementation"):
        CompressedCache(theirs.config)
    with pytest.raises(RuntimeError, match="hands its keys unchanged"):
        theirs.generate(ids, **{CACHE: CompressedCache(ours.config)}, max_new_tokens=2)
    with pytest.raises(NotImplementedError, match="causal mask"):
        ours(ids, torch.ones(1, 1, 4, 4, dtype=torch.bool), **{CACHE: CompressedCache(ours.config)})
    with pytest.raises(NotImplementedError, match="output_attentions"):
        ours(ids, output_attentions=True)


@pytest.mark.parametrize("family", ["bloom", "xglm", "bigbird_pegasus", "deepseek_v4"])
def test_a_model_that_would_misread_the_masks_is_refused(family):
    with torch.device("meta"), pytest.raises(ValueError, match='cannot take attn_implementation="flashweld"'):
        AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family), attn_implementation="flashweld")


@pytest.mark.parametrize("name", ["sinks", "block_indices", "indices"])
def test_an_argument_that_would_change_the_result_is_refused(name):
    x, attend = torch.zeros(1, 2, 3, 8), transformers.AttentionInterface()["flashweld"]
    with pytest.raises(NotImplementedError, match=f"`{name}`"):
        attend(torch.nn.Module(), x, x, x, None, **{name: torch.zeros(1, 3, 2)})


def test_learned_queries_serve_a_whole_batch():
    query, key, interface = torch.randn(1, 2, 3, 8), torch.randn(4, 2, 5, 8), transformers.AttentionInterface()
    calls = [
        interface[name](torch.nn.Module(), query, key, key, None, is_causal=False) for name in ("flashweld", "sdpa")
    ]
    assert_close(calls[0][0], calls[1][0])


@torch.no_grad()
def test_layers_that_share_keys_have_the_plain_logits():
    models, batch = tiny_pair("gemma4_text", "cpu"), {"input_ids": torch.randint(1, 100, (1, 20))}
    assert_close(*(model(**batch, logits_to_keep=5).logits for model in models), tolerance=1e-4)
    assert_close(*(generated_logits(model, batch, cache_implementation="static") for model in models), tolerance=1e-4)


@pytest.mark.parametrize("family", UNUSUAL)
def test_the_compressed_cache_refuses_a_second_use_of_its_keys(family):
    ours, ids = tiny_pair(family, "cpu")[0], torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(NotImplementedError, match="attends twice"):
        ours.generate(ids, **{CACHE: CompressedCache(ours.config)}, max_new_tokens=2)


def smol(attention):
    return AutoModelForCausalLM.from_pretrained(SMOL, attn_implementation=attention, dtype=torch.float32)


@pytest.mark.hub
def test_smollm2_gives_sdpa_s_greedy_text():
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    chats = [
        [{"role": "user", "content": text}]
        for text in ("Why is the sky blue?", "Name three rivers, and say where each of them ends.")
    ]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()

    def texts(model, **options):
        return tokenizer.batch_decode(model.generate(**batch, max_new_tokens=40, do_sample=False, **options))

    ours, expected = smol("flashweld"), texts(smol("sdpa"))
    assert texts(ours) == expected
    assert texts(ours, **{CACHE: CompressedCache(ours.config, "tq8")}) == expected


@pytest.mark.hub
def test_twenty_steps_of_fine_tuning_give_sdpa_s_losses():
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="right")

    def losses(attention):
        model = smol(attention).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        for step in range(20):
            texts = [
                f"{step} plus {step + 1} makes {2 * step + 1}, as anyone can check.",
                f"Twice {step} is {2 * step}.",
            ]
            batch = tokenizer(texts, padding=True, return_tensors="pt")
            loss = model(**batch, labels=batch["input_ids"].where(batch["attention_mask"].bool(), -100)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    found, expected = list(losses("flashweld")), list(losses("sdpa"))
    print("largest relative difference:", max(abs(one / other - 1) for one, other in zip(found, expected, strict=True)))
    assert expected[-1] < expected[0] / 2
    assert found == pytest.approx(expected, rel=1e-4)
