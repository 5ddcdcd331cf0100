use std::{fmt, str::FromStr};

use crate::Error;

/// How a weight matrix is stored in a model file. The names and block formats are ggml's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, reason = "these are the names that users know")]
pub enum WeightType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper 16 bits of an f32.
    BF16,
    /// 4-bit codes, with a scale for every 32.
    Q4_0,
    /// 4-bit codes, with a scale and a minimum for every 32.
    Q4_1,
    /// 5-bit codes, with a scale for every 32.
    Q5_0,
    /// 5-bit codes, with a scale and a minimum for every 32.
    Q5_1,
    /// 8-bit codes, with a scale for every 32.
    Q8_0,
    /// 4-bit codes in blocks of 256, with a 6-bit scale and minimum for every 32.
    Q4_K,
    /// 5-bit codes in blocks of 256, with a 6-bit scale and minimum for every 32.
    Q5_K,
    /// 6-bit codes in blocks of 256, with an 8-bit scale for every 16.
    Q6_K,
    /// 2-bit codes in blocks of 256, with a 4-bit scale and minimum for every 16.
    Q2_K,
    /// 3-bit codes in blocks of 256, with a 6-bit scale for every 16.
    Q3_K,
    /// 4-bit indices of uneven levels, with a scale for every 32.
    IQ4_NL,
    /// The same indices in blocks of 256, with a 6-bit scale for every 32.
    IQ4_XS,
    /// 4-bit floats, with a power of two for every 32.
    MXFP4,
}

impl WeightType {
    /// Every supported type.
    pub const ALL: [Self; 16] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::Q2_K,
        Self::Q3_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
    ];

    /// The weights in one block. A row is a whole number of blocks.
    pub const fn block_weights(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 1,
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::IQ4_NL | Self::MXFP4 => 32,
            Self::Q2_K | Self::Q3_K | Self::Q4_K | Self::Q5_K | Self::Q6_K | Self::IQ4_XS => 256,
        }
    }

    /// The bytes that one block takes in a file.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
            Self::Q2_K => 84,
            Self::Q3_K => 110,
            Self::IQ4_XS => 136,
            Self::MXFP4 => 17,
        }
    }

    /// Whether the type holds integer codes, and so multiplies quantized activations.
    pub const fn is_quantized(self) -> bool {
        self.block_weights() > 1
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl FromStr for WeightType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            Error::Descriptor { op: "weight type", reason: format!("`{name}` is not one of {:?}", Self::ALL) }
        })
    }
}
