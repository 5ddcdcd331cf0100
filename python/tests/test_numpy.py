import subprocess
import sys
from pathlib import Path

import flashweld
import numpy as np
import pytest
import torch


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_arrays_give_the_bits_of_tensors_in_any_layout(dtype):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 4, 9, 16)).astype(dtype)
    misaligned = np.frombuffer(b"\0" + v.tobytes(), dtype, offset=1).reshape(v.shape)
    arrays = q[:, :, ::-1], np.asfortranarray(k), misaligned, np.tri(9, dtype=bool).T
    found = flashweld.scaled_dot_product_attention(*arrays)
    assert isinstance(found, np.ndarray) and found.dtype == dtype
    assert np.array_equal(found, flashweld.scaled_dot_product_attention(*(torch.tensor(a.copy()) for a in arrays)))


def test_a_numpy_cache_is_written_in_place():
    new, cache, angles = np.ones((1, 1, 1, 8), np.float32), np.zeros((2, 1, 4, 1, 8), np.float32), np.zeros((4, 4))
    found = flashweld.flash_attn_with_kvcache(0 * new, *cache, new, new, np.cos(angles), np.sin(angles), 1)
    assert (found == 0.5).all() and cache[:, 0, :, 0, 0].tolist() == [[0, 1, 0, 0]] * 2


def test_doubles_are_refused():
    with pytest.raises(TypeError, match="not float64"):
        flashweld.scaled_dot_product_attention(*np.zeros((3, 4, 8)))


def test_the_numpy_example_needs_no_pytorch():
    example = Path(__file__).parent.parent / "examples/with_numpy.py"
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, example], check=True)
