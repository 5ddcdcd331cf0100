//! The names of matmul kernels, as the command line and the tuning store spell them.

use std::{fmt, str::FromStr};

use crate::{
    Error,
    op::{MatmulKernel, Tiling},
};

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
