//! The kernels that a projection can ask for, and their names on the command line and in the tuning store.

use std::{fmt, str::FromStr};

use crate::Error;

/// The kernel of a matmul.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatmulKernel {
    /// The fastest that the device has.
    #[default]
    Auto,
    /// The kernel for a few tokens, which streams the weights once for every four. On the CPU it is `Auto`.
    Streaming,
    /// The kernel on a GPU's matrix instructions. A tiling that the device does not offer is refused.
    Tiled(Tiling),
    /// The kernel that needs no special hardware, which GPUs older than NVIDIA's Hopper get. On the CPU it is `Auto`.
    Portable,
    /// A baseline for benchmarks: one thread an output, one weight at a time, with activations left as floats.
    Naive,
}

/// How [`MatmulKernel::Tiled`] divides its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The weight rows that a multiprocessor has of a tile. On Hopper, tiles of 128 tokens or more take a pair of those.
    pub rows: usize,
    /// The tokens of a tile.
    pub tokens: usize,
    /// The multiprocessors, or pairs, that divide among them the columns of the tiles that do not fill a wave.
    pub sharers: usize,
}

/// What a projection's kernel rounds before it multiplies. Sums are always f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// Nothing.
    None,
    /// Quantized matrices multiply the Q8_1 form of the activations, and float matrices the floats.
    Q8_1,
    /// Each token is scaled by a power of two, which puts its largest activation in [2¹⁴, 2¹⁵), and is rounded to f16.
    /// A group's scale and minimum are rounded to f16, and so is each weight that is made of them. So they must
    /// be within ±65,504.
    F16,
    /// The same scaling, with activations rounded to bf16. All the matrices are BF16, and stay exact.
    BF16,
    /// All the matrices are F32. Each weight and each scaled activation is the sum of two bf16s, which keep 16 bits of it,
    /// and the product of the two small ones is left out.
    TwoBF16,
}

/// `auto`, `streaming`, `portable`, `naive`, or `tiled:ROWSxTOKENS/SHARERS`.
impl fmt::Display for MatmulKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tiled(Tiling { rows, tokens, sharers }) => f.pad(&format!("tiled:{rows}x{tokens}/{sharers}")),
            plain => f.pad(&format!("{plain:?}").to_lowercase()),
        }
    }
}

impl FromStr for MatmulKernel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let tiled = || {
            let (tile, sharers) = name.strip_prefix("tiled:")?.split_once('/')?;
            let (rows, tokens) = tile.split_once('x')?;
            let [rows, tokens, sharers] = [rows, tokens, sharers].map(|number| number.parse().ok());
            Some(Self::Tiled(Tiling { rows: rows?, tokens: tokens?, sharers: sharers? }))
        };
        let plain = [Self::Auto, Self::Streaming, Self::Portable, Self::Naive];
        plain.into_iter().find(|kernel| kernel.to_string() == name).or_else(tiled).ok_or_else(|| Error::Descriptor {
            op: "matmul kernel",
            reason: format!("`{name}` is not auto, streaming, portable, naive or tiled:ROWSxTOKENS/SHARERS"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_back() {
        let tiled = MatmulKernel::Tiled(Tiling { rows: 128, tokens: 64, sharers: 132 });
        for (kernel, name) in [(tiled, "tiled:128x64/132"), (MatmulKernel::Streaming, "streaming")] {
            assert_eq!((kernel.to_string().as_str(), name.parse()), (name, Ok(kernel)));
        }
        for name in ["", "tiled", "tiled:128x64", "tiled:128x-1/2"] {
            assert!(name.parse::<MatmulKernel>().is_err(), "{name}");
        }
    }
}
