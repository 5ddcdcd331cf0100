import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flashweld import FusedGateUp, FusedQKV, QuantizedLinear
from reference import assert_close, random

# Activations are rounded to 8 bits in blocks of 32, which gives normal ones an error of about 0.5%.
ACTIVATION_ERROR = 0.01


def decoded(weight, weight_type=None):
    return QuantizedLinear(weight, weight_type=weight_type).dequantize().double()


@pytest.mark.parametrize(("weight_type", "error"), [(None, 0.007), ("q4_0", 0.1), ("q4_k", 0.08), ("f32", 1e-9)])
@pytest.mark.parametrize("tokens", [(), (3, 11), (0,)], ids=str)
def test_a_layer_multiplies_by_its_decoded_weights(device, weight_type, error, tokens):
    weight, bias = random([(50, 256), (50,)], device)
    x = torch.randn(*tokens, 256, device=device, requires_grad=True)
    layer = QuantizedLinear(weight, bias, weight_type=weight_type)
    assert (layer.dequantize() - weight).norm() <= error * weight.norm()
    found, expected = layer(x), F.linear(x.double(), layer.dequantize().double(), bias.double())
    assert_close(found, expected, tolerance=ACTIVATION_ERROR)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 37])
def test_16_bits_give_the_rounded_result_of_f32(device, poisoned, dtype, tokens):
    weight, bias = random([(64, 256), (64,)], device)
    x = torch.randn(256, tokens, device=device, dtype=dtype).T.requires_grad_()
    qkv = FusedQKV(weight, weight[:32], weight[32:], head_dim=32)
    layers = [QuantizedLinear(weight, bias), FusedGateUp(weight, -weight), lambda x: torch.cat(qkv(x), -2)]
    for layer in [*layers, QuantizedLinear(weight)]:
        found, exact = layer(x), layer(x.float())
        torch.testing.assert_close(found, exact.to(dtype), rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (found, exact)))


def test_a_layer_moves_copies_and_loads_like_any_module(device):
    layer, other = (QuantizedLinear(*random([(48, 64), (48,)], "cpu")) for _ in range(2))
    x = torch.randn(2, 64)
    other.load_state_dict(layer.state_dict())
    found = copy.deepcopy(other).to(device).half()(x.to(device).half())
    assert found.dtype == torch.float16
    assert_close(found, layer(x), tolerance=2 * ACTIVATION_ERROR)
    assert np.array_equal(layer(x.numpy()), layer(x))


def test_the_state_of_another_shape_with_as_many_bytes_is_refused():
    tall, wide = (QuantizedLinear(torch.randn(shape)) for shape in [(512, 256), (256, 512)])
    assert tall.weight.shape == wide.weight.shape
    with pytest.raises(ValueError, match="packed for another"):
        wide.load_state_dict(tall.state_dict())


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "F16"])
def test_a_gguf_tensor_keeps_its_values(tmp_path, name):
    import gguf

    kind, path = gguf.GGMLQuantizationType[name], tmp_path / "weights.gguf"
    blocks = gguf.quantize(torch.randn(20, 64).numpy(), kind)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("weight", blocks, raw_dtype=kind)
    writer.add_tensor("bias", np.ones(20, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    layer = QuantizedLinear(*gguf.GGUFReader(path).tensors)
    assert np.array_equal(layer.dequantize(), gguf.dequantize(blocks, kind))
    assert (layer(torch.zeros(64)) == 1).all()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate_and_up_are_the_unfused_chain(device, activation):
    gate, up, norm, x = random([(48, 256), (48, 256), (256,), (2, 5, 256)], device)
    found = FusedGateUp(gate / 16, up, weight_type="q4_0", activation=activation, norm=norm, eps=0.5)(x)
    normed = F.rms_norm(x, [256], norm, 0.5).double()
    gated = normed @ decoded(gate / 16, "q4_0").T
    gated = F.silu(gated) if activation == "silu" else F.gelu(gated, approximate="tanh")
    assert_close(found, gated * (normed @ decoded(up, "q4_0").T), tolerance=2 * ACTIVATION_ERROR)


@pytest.mark.parametrize("interleaved", [False, True])
def test_qkv_is_the_unfused_chain(device, interleaved):
    weights, biases = (random([(rows, *rest) for rows in (128, 64, 64)], device) for rest in ([256], []))
    x, positions = torch.randn(2, 5, 256, device=device), torch.arange(100, 105, device=device)
    frequencies = 0.5 ** torch.arange(16.0)
    layer = FusedQKV(*weights, head_dim=32, biases=biases, rope_frequencies=frequencies, rotary_interleaved=interleaved)
    turns = (1j * positions[:, None, None] * frequencies.double().to(device)).exp()
    for index, (found, weight, bias) in enumerate(zip(layer(x, positions), weights, biases, strict=True)):
        expected = F.linear(x.double(), decoded(weight), bias.double()).unflatten(-1, (-1, 32))
        if index < 2:
            axis = -1 if interleaved else -2
            pairs = torch.complex(*expected.unflatten(-1, (16, 2) if interleaved else (2, 16)).unbind(axis)) * turns
            expected = torch.stack([pairs.real, pairs.imag], axis).flatten(-2)
        assert_close(found, expected, tolerance=ACTIVATION_ERROR)


WEIGHT = torch.ones(32, 64)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: QuantizedLinear(WEIGHT, weight_type="q9"), ValueError, "Q9"),
        (lambda: QuantizedLinear(WEIGHT, weight_type="q4_k"), ValueError, "multiple of 256"),
        (lambda: QuantizedLinear(WEIGHT * torch.nan), ValueError, "not finite"),
        (lambda: QuantizedLinear(WEIGHT[0]), ValueError, "`weight` must be a matrix"),
        (lambda: QuantizedLinear(WEIGHT, WEIGHT[0]), ValueError, "`bias` must have the shape"),
        (lambda: QuantizedLinear(WEIGHT)(WEIGHT.T), ValueError, "`input` must have the shape"),
        (lambda: QuantizedLinear(WEIGHT)(WEIGHT.double()), TypeError, "`input` must be float32"),
        (lambda: FusedGateUp(WEIGHT, WEIGHT[:16]), ValueError, "`up` must be 32 × 64"),
        (lambda: FusedQKV(WEIGHT, WEIGHT, WEIGHT, head_dim=24), ValueError, "rows"),
        (lambda: FusedQKV(WEIGHT, WEIGHT, WEIGHT, head_dim=16, rope_frequencies=[1])(WEIGHT), ValueError, "positions"),
        (
            lambda: FusedGateUp(WEIGHT, WEIGHT)(torch.ones(64, requires_grad=True)).sum().backward(),
            NotImplementedError,
            "no gradient",
        ),
    ],
)
def test_a_refusal_names_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()
