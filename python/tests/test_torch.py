"""How the ops fit into PyTorch: custom ops, compiling, autocast, checkpointing, threads, forks, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import flashweld
import pytest
import reference
import torch
from flashweld import _native, _torch, flash_attn_func, scaled_dot_product_attention
from reference import assert_close, random, usual_dtype
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "flashweld":
            self.calls.append((op, arguments))
        return op(*arguments, **(keywords or {}))


def block(x, bias, linear):
    """Uses every op that has a gradient."""
    q, k, v = linear(x).unflatten(-1, (3, 2, 64)).unbind(2)
    first = scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), bias).transpose(1, 2)
    parts = [flash_attn_func(q, k, values, causal=True, return_attn_probs=True)[:2] for values in (v, first)]
    return flashweld.merge_attention(*parts[0], *parts[1])[0]


def block_inputs(device, tokens=20):
    x, bias = random([(2, tokens, 64), (tokens, tokens)], device, usual_dtype(device), requires_grad=True)
    return x, bias, flashweld.QuantizedLinear(torch.randn(384, 64, device=device) / 8)


def test_every_op_passes_opcheck(device):
    inputs = block_inputs(device)
    cache = flashweld.KVCache(layers=1, heads=2, head_dim=64, context=64, device=device)
    cache.begin([cache.open()], 2)
    with Recorder() as recorder:
        block(*inputs).sum().backward()
        cache.attend(0, *random([(1, 2, 2, 64)] * 3, device))
    names = {"attention", "attention_backward", "merge_attention", "projection", "dequantize", "cache_attend"}
    assert {op._opname for op, _ in recorder.calls} == names
    calls = {(op, tuple(each is None for each in arguments)): arguments for op, arguments in recorder.calls}
    for (op, _), arguments in calls.items():
        has_gradient = op._opname in ("attention", "merge_attention", "projection")
        fresh = [
            each.detach().requires_grad_(has_gradient and each.is_floating_point()) if torch.is_tensor(each) else each
            for each in arguments
        ]
        torch.library.opcheck(op, fresh)


def test_a_whole_graph_compiles_with_changing_lengths(device):
    compiled = torch.compile(block, fullgraph=True)
    for tokens in (20, 33, 47):
        x, bias, linear = block_inputs(device, tokens)
        outputs = [function(x, bias, linear) for function in (compiled, block)]
        upstream = torch.randn_like(outputs[0])
        found, expected = ([each, *torch.autograd.grad(each, [x, bias], upstream)] for each in outputs)
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other)


def test_every_function_traces_as_one_graph(device):
    dtype = usual_dtype(device)
    q, k, v, angles = random([(2, 3, 2, 64)] * 3 + [(16, 32)], device, dtype)
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32, device=device)
    weight = torch.randn(64, 64, device=device)
    qkv = flashweld.FusedQKV(weight, weight, weight, head_dim=32, rope_frequencies=[1.0, 0.1])
    gate_up = flashweld.FusedGateUp(weight, weight)
    cache = flashweld.KVCache(layers=2, heads=2, head_dim=64, context=64, sequences=2, device=device)
    cache.begin([cache.open(), cache.open()], 3)

    def everything(pool):
        packed = [each.flatten(0, 1) for each in (q, k, v)]
        return [
            scaled_dot_product_attention(*packed, is_causal=True),
            scaled_dot_product_attention(q[None], k[:1], v[:1], dropout_p=0.5),
            flashweld.quantized_attention(q, k, v),
            flashweld.flash_attn_varlen_func(*packed, offsets, offsets, 4, 4),
            flashweld.flash_attn_with_kvcache(q, *pool, k, v, angles.cos(), angles.sin(), offsets[1:], causal=True),
            *qkv(q, offsets[1:]),
            gate_up(q),
            cache.attend(1, cache.attend(0, q, k, v), k, v),
            *pool,
        ]

    results = []
    for function in (everything, torch.compile(everything, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(function(random([(2, 16, 2, 64)] * 2, device, dtype)))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


def test_a_copied_input_gives_the_strides_that_the_compiler_expects(device):
    x = torch.randn(2, 5, 8, 3, device=device).permute(0, 3, 1, 2)
    with Recorder() as recorder:
        scaled_dot_product_attention(x, x, x)
    torch.library.opcheck(*recorder.calls[0], test_utils="test_faketensor")


def test_autocast_sets_the_type(device):
    inputs = random([(1, 2, 9, 64)] * 3, device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        found = scaled_dot_product_attention(*inputs)
        assert flashweld.QuantizedLinear(torch.randn(16, 64, device=device))(inputs[0]).dtype == torch.bfloat16
    assert torch.equal(found, scaled_dot_product_attention(*(each.bfloat16() for each in inputs)))
    assert torch.autograd.grad(found.sum(), inputs)[0].dtype == torch.float32


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, use_reentrant):
    def attend(x):
        return flash_attn_func(x, x, x, dropout_p=0.5)

    gradients, x = [], torch.randn(1, 30, 2, 64, device=device, dtype=usual_dtype(device), requires_grad=True)
    for function in (attend, lambda x: checkpoint(attend, x, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        x.grad = None
        function(x).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_derivatives_that_do_not_exist_raise():
    x = torch.randn(1, 3, 2, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(flash_attn_func(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="attention_backward has no gradient"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="no gradient for `alibi_slopes`"):
        flash_attn_func(*[x.detach()] * 3, alibi_slopes=torch.ones(2, requires_grad=True)).sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        flash_attn_func(forward_ad.make_dual(x.detach(), x.detach()), x, x)


@pytest.mark.parametrize("has_dlpack", [True, False])
def test_calls_that_differ_in_one_thing_do_not_share_a_launch(device, has_dlpack, monkeypatch):
    if has_dlpack:
        assert _torch._read((torch.zeros(1, device=device), None))
    else:
        monkeypatch.setattr(_torch, "_read", _native.LayoutReader([torch.Tensor], None).read)
    memory = torch.randn(2 * 2 * 64 + 1, device=device, dtype=torch.float16)
    x = memory[:-1].view(1, 2, 2, 64)
    shifted = memory[1:].view(x.shape)
    for v in (x, x.transpose(1, 2), shifted, x._neg_view(), x.bfloat16(), x.clone().requires_grad_(), x[..., :32]):
        q = x.to(v.dtype)
        found = flash_attn_func(q, q, v)
        assert found.requires_grad == v.requires_grad
        assert_close(found, reference.attention(q, q, v)[0])
    with pytest.raises(ValueError, match="`key` is on meta"):
        flash_attn_func(x, x.to("meta"), x)
    assert flash_attn_func(*[x.to("meta")] * 3).is_meta


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_without_strides_raise():
    x = torch.zeros(2, 3, 2, 8)
    for odd in (x.to_sparse(), torch.nested.nested_tensor(list(x))):
        with pytest.raises(RuntimeError):
            flash_attn_func(x, odd, x)


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.zeros(1, 3, 2, 8)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        flash_attn_func(x, x, x)


@pytest.mark.parametrize("own_streams", [False, True])
def test_two_threads_get_the_bits_of_one(device, own_streams):
    # Many tiles share out their work by a counter, and a lone query splits its keys through the scratch.
    shapes = [[(4, 300, 8, 64)] * 3, [(1, 1, 2, 64), (1, 4000, 2, 64), (1, 4000, 2, 64)]]
    jobs = [[random(each, device, usual_dtype(device)) for each in shapes] for _ in range(2)]
    expected = [[flash_attn_func(*inputs) for inputs in job] for job in jobs]
    torch.get_device_module(device).synchronize()

    def work(job, results):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams and device == "cuda" else None):
            found = [[flash_attn_func(*inputs) for inputs in job] for _ in range(100 if device == "cuda" else 5)]
            return all(torch.equal(*pair) for each in found for pair in zip(each, results, strict=True))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, jobs, expected))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_forked_workers_compute_and_are_refused_the_parent_s_cache():
    x, weight = random([(1, 200, 4, 64), (256, 64)], "cpu")
    cache = flashweld.KVCache(layers=1, heads=1, head_dim=16, context=64)

    def compute():
        return flashweld.QuantizedLinear(weight)(flash_attn_func(x, x, x))

    def in_worker(_):
        with pytest.raises(RuntimeError, match="before the process forked"):
            cache.open()
        return compute()

    expected = compute()
    for found in DataLoader(range(2), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork", timeout=60):
        assert_close(found, expected, tolerance=1e-3)


@pytest.mark.cuda
def test_a_call_keeps_its_place_on_a_side_stream():
    x = torch.zeros(2, 200, 4, 64, device="cuda", dtype=torch.float16)
    later, side = torch.randn_like(x), torch.cuda.Stream()
    flash_attn_func(x, x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.copy_(later)
        found = flash_attn_func(x, x, x)
    side.synchronize()
    assert_close(found, reference.attention(later, later, later)[0])


@pytest.mark.cuda
def test_a_graph_replays_both_passes_on_new_inputs():
    def step():
        output = block(x, bias, linear)
        return output, *torch.autograd.grad(output.square().sum(), [x, bias])

    with torch.cuda.stream(torch.cuda.Stream()):
        x, bias, linear = block_inputs("cuda")
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            found = step()
        for _ in range(3):
            x.detach().normal_()
            graph.replay()
            torch.testing.assert_close(found, step(), rtol=0, atol=0)


@pytest.mark.cuda
def test_each_replay_drops_anew():
    x = torch.randn(1, 30, 2, 64, device="cuda", dtype=torch.float16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = flash_attn_func(x, x, x, dropout_p=0.5)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert output.isfinite().all() and not torch.equal(first, output)


@pytest.mark.cuda
def test_the_compiler_s_own_graphs_work():
    compiled = torch.compile(lambda x: flash_attn_func(x, x, x, causal=True), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2, 200, 4, 64, device="cuda", dtype=torch.float16)
        assert torch.equal(compiled(x), flash_attn_func(x, x, x, causal=True))


def test_a_gradient_of_zeros_without_memory(device):
    """`sgn` passes one back, and `cat` hands out views of it whose addresses are not null."""
    x = torch.randn(1, 3, 2, 8, device=device, requires_grad=True)
    outputs = [flash_attn_func(x, x, x) for _ in range(2)]
    (gradient,) = torch.autograd.grad(torch.cat(outputs).sgn().sum(), x)
    assert torch.equal(gradient, torch.zeros_like(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_vectorized_jacobian_equals_one_of_single_rows(device):
    q, k, v = torch.randn(3, 1, 3, 2, 8, device=device)
    jacobians = [
        torch.autograd.functional.jacobian(lambda q: flash_attn_func(q, k, v), q, vectorize=vectorize)
        for vectorize in (True, False)
    ]
    assert_close(*jacobians)
