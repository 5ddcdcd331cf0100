"""Writes ggml-types.gguf, which holds random blocks of every type that PyPI's `gguf` package knows.

Tensor `<TYPE>.blocks` is one row of that type. Where the package can dequantize it, `<TYPE>.floats` is the result.
"""

from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, quants

COLUMNS = 512
# MXFP4's two subnormal powers, the first normal one, and the largest whose weights are all finite.
EXTREME_EXPONENTS = [0, 1, 2, 252]


def add_type(writer: GGUFWriter, kind: GGMLQuantizationType) -> None:
    random = np.random.default_rng(int(kind))
    shape = (COLUMNS // GGML_QUANT_SIZES[kind][0], GGML_QUANT_SIZES[kind][1])
    blocks = random.integers(0, 256, shape, dtype=np.uint8)
    if kind == GGMLQuantizationType.MXFP4:
        blocks[: len(EXTREME_EXPONENTS), 0] = EXTREME_EXPONENTS
    try:
        while True:
            with np.errstate(all="ignore"):
                floats = quants.dequantize(blocks, kind).astype(np.float32)
            redrawn = ~np.isfinite(floats).all(axis=1)
            if not redrawn.any():
                break
            blocks[redrawn] = random.integers(0, 256, blocks[redrawn].shape, dtype=np.uint8)
        writer.add_tensor(f"{kind.name}.floats", floats.reshape(1, COLUMNS))
    except NotImplementedError:
        print(f"the package cannot dequantize {kind.name}")
    writer.add_tensor(f"{kind.name}.blocks", blocks.reshape(1, -1), raw_dtype=kind)


def main() -> None:
    writer = GGUFWriter(Path(__file__).with_name("ggml-types.gguf"), "none")
    for kind in GGMLQuantizationType:
        add_type(writer, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
