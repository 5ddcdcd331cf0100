"""Layers whose weights are quantized."""

import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from . import _arrays, _native, _numpy
from ._arrays import HAS_TORCH, Module, library_of
from ._kernel import Array, Operand, expect_floats
from ._projection import MATRICES, PROJECT, Options, dequantize

FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
DEFAULT_TYPE = "Q8_0"
OPERANDS = (*MATRICES, "norm", "bias", "turns")


class _Stored(NamedTuple):
    """A matrix in host memory, row after row."""

    weight_type: str
    rows: int
    columns: int
    contents: Any
    wanted_type: str


def _on_host(array: Any) -> Any:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.detach().cpu().contiguous()


def _stored(name: str, weight: Any, weight_type: str | None) -> _Stored:
    if hasattr(weight, "tensor_type"):
        shape, contents = [int(size) for size in reversed(weight.shape)], weight.data
        stored_type = default = weight.tensor_type.name
    else:
        dtype = library_of(weight, name).dtype_name(weight.dtype)
        expect_floats(name, dtype)
        shape, contents, stored_type, default = list(weight.shape), weight, FLOAT_TYPES[dtype], DEFAULT_TYPE
    if len(shape) != 2:
        raise ValueError(f"`{name}` must be a matrix, but its shape is {tuple(shape)}")
    return _Stored(stored_type, shape[0], shape[1], _on_host(contents), (weight_type or default).upper())


def _floats(name: str, vector: Any, size: int) -> Any:
    """A vector, from an array or from a GGUF file, as a NumPy array of its own."""
    vector = _on_host(vector.data if hasattr(vector, "tensor_type") else vector)
    library = library_of(vector, name)
    expect_floats(name, library.dtype_name(vector.dtype))
    if tuple(vector.shape) != (size,):
        raise ValueError(f"`{name}` must have the shape ({size},), not {tuple(vector.shape)}")
    return np.asarray(library.cast(vector, "float32")).copy()


def _memory(array: Any) -> tuple[int, int]:
    return library_of(array, "weight").address(array), array.nbytes


class _Projection(Module):
    """Packed weights are buffers of bytes that suit every device, so `.to()` and `state_dict()` work."""

    weight: Any
    bias: Any

    def __init__(self, weights: dict[str, Any], weight_type: str | None, **options: Any) -> None:
        super().__init__()
        first, *others = matrices = [_stored(name, weight, weight_type) for name, weight in weights.items()]
        rows = others[0].rows if len(others) == 2 else first.rows
        for name, matrix in zip(list(weights)[1:], others, strict=True):
            if (matrix.rows, matrix.columns) != (rows, first.columns):
                raise ValueError(f"`{name}` must be {rows} × {first.columns}, not {matrix.rows} × {matrix.columns}")
        types = ",".join(matrix.wanted_type for matrix in matrices)
        self.options = Options(types, first.rows, rows, first.columns, **options)
        self.in_features = first.columns

        sizes = _native.packed_bytes(self.options)
        packed = [_numpy.allocate(None, Operand.dense([size], "uint8")) for size in sizes]
        sources = [(matrix[:3], _memory(matrix.contents)) for matrix in matrices]
        _native.pack(self.options, sources, [_memory(array) for array in packed])
        device = getattr(next(iter(weights.values())), "device", "cpu")
        for name in (*OPERANDS, "packing"):
            self.register_buffer(name, None)
        for name, array in zip(MATRICES, packed, strict=False):
            setattr(self, name, _arrays.torch.from_numpy(array).to(device) if HAS_TORCH else array)
        self._keep("packing", self._packing())

    def _packing(self) -> Any:
        """A checksum of what decides the meaning of the packed bytes."""
        types, rows, kv_rows, columns, _, _, head_dim, rotary_dim, interleaved, *_ = self.options
        text = f"{types} {rows} {kv_rows} {columns} {head_dim} {rotary_dim} {bool(interleaved)}"
        return np.array([zlib.crc32(text.encode())], np.int64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
        found = state_dict.get(f"{prefix}packing")
        if found is not None and found.tolist() != self._packing().tolist():
            raise ValueError(f"`{prefix}weight` was packed for another type, shape or RoPE than that of {self}")
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)

    def extra_repr(self) -> str:
        return f"{self.options.weight_types}, in_features={self.in_features}"

    def _keep(self, name: str, array: Any) -> None:
        setattr(self, name, _arrays.torch.from_numpy(array).to(self.weight.device) if HAS_TORCH else array)

    def _project(self, input: Any, positions: Any = None) -> Sequence[Any]:
        library = library_of(input, "input")
        dtype = library.autocast_dtype(input) or library.dtype_name(input.dtype)
        # A module finds a buffer only after a failed lookup, which is slow.
        buffers = self._buffers
        kept: list[Any] = [buffers[name] if name in buffers else getattr(self, name) for name in OPERANDS]
        if HAS_TORCH and library is _numpy:
            kept = [None if tensor is None else tensor.numpy() for tensor in kept]
        first, second, third, norm, bias, turns = kept
        norm = None if norm is None else library.cast(norm, "float32")
        bias = None if bias is None else library.cast(bias, "float32")
        # Only the QKV kernel adds a bias itself.
        adds_bias = bias is not None and third is None
        inputs = input, first, second, third, norm, None if adds_bias else bias, turns, positions
        options = Options(*self.options[:-2], dtype, "float32" if adds_bias else dtype)
        outputs = library.run(PROJECT, inputs, options)
        return [library.cast(outputs[0] + bias, dtype)] if adds_bias else outputs


class QuantizedLinear(_Projection):
    """`torch.nn.Linear` with frozen, quantized weights. Gradients reach the input.

    `weight` is `(out_features, in_features)` floats, or a tensor of `gguf.GGUFReader`. `weight_type` is one of q4_0,
    q4_1, q5_0, q5_1, q8_0, q4_k, q5_k and q6_k. By default floats become q8_0, and a GGUF tensor stays as it is.
    """

    def __init__(self, weight: Any, bias: Any = None, *, weight_type: str | None = None) -> None:
        super().__init__({"weight": weight}, weight_type)
        self.out_features = self.options.rows
        if bias is not None:
            self._keep("bias", _floats("bias", bias, self.out_features))

    def forward(self, input: Array) -> Array:
        output: Array = self._project(input)[0]
        return output

    def dequantize(self) -> Any:
        """The float32 matrix that the codes stand for."""
        return dequantize(self.weight, self.options)


class FusedGateUp(_Projection):
    """`activation(gate(x)) * up(x)` in one launch, where `x` is the input or, with `norm`, its RMSNorm.

    Weights are as for `QuantizedLinear`. It has no gradient.
    """

    def __init__(
        self,
        gate: Any,
        up: Any,
        *,
        weight_type: str | None = None,
        activation: Literal["silu", "gelu_tanh"] = "silu",
        norm: Any = None,
        eps: float = 1e-6,
    ) -> None:
        if activation not in ("silu", "gelu_tanh"):
            raise ValueError(f'`activation` must be "silu" or "gelu_tanh", not {activation!r}')
        epsilon = None if norm is None else eps
        super().__init__({"gate": gate, "up": up}, weight_type, epsilon=epsilon, gelu=activation != "silu")
        if norm is not None:
            self._keep("norm", _floats("norm", norm, self.in_features))

    def forward(self, input: Array) -> Array:
        output: Array = self._project(input)[0]
        return output


class FusedQKV(_Projection):
    """RMSNorm, the three projections, their biases and RoPE in one launch. All but the projections are optional.

    Weights are as for `QuantizedLinear`. `rope_frequencies` are the radians per position of each rotated pair, which
    transformers calls `inv_freq`. A pair is elements `i` and `i + pairs` of a head, or neighbours with
    `rotary_interleaved`, as in llama's GGUF files. It has no gradient.
    """

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        head_dim: int,
        weight_type: str | None = None,
        biases: Sequence[Any] | None = None,
        norm: Any = None,
        eps: float = 1e-6,
        rope_frequencies: Any = None,
        rotary_interleaved: bool = False,
    ) -> None:
        if head_dim < 2:
            raise ValueError(f"`head_dim` must be at least 2, not {head_dim}")
        turns = [] if rope_frequencies is None else _native.rope_turns([float(each) for each in rope_frequencies])
        rotary = {"rotary_dim": 2 * len(turns), "interleaved": rotary_interleaved}
        epsilon = None if norm is None else eps
        super().__init__({"q": q, "k": k, "v": v}, weight_type, epsilon=epsilon, head_dim=head_dim, **rotary)
        if norm is not None:
            self._keep("norm", _floats("norm", norm, self.in_features))
        if turns:
            self._keep("turns", np.array(turns, np.uint32).view(np.int32))
        if biases is not None:
            if len(biases) != 3:
                raise ValueError(f"`biases` must be those of q, k and v, not {len(biases)} of them")
            sizes = self.options.rows, self.options.kv_rows, self.options.kv_rows
            self._keep("bias", np.concatenate([_floats("biases", *each) for each in zip(biases, sizes, strict=True)]))

    def forward(self, input: Array, positions: Array | None = None) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each `(..., heads, head_dim)`. RoPE needs `positions`, one for each token."""
        if (positions is None) != (self.options.rotary_dim == 0):
            raise ValueError("`positions` must be given exactly if the layer has `rope_frequencies`")
        if positions is not None:
            library = library_of(positions, "positions")
            if library.dtype_name(positions.dtype) not in ("int32", "int64"):
                raise TypeError(f"`positions` must be int32 or int64, not {positions.dtype}")
            positions = library.functions.broadcast_to(library.cast(positions, "int32"), input.shape[:-1])
        queries, keys, values = self._project(input, positions)
        return queries, keys, values
