//! How weights lie in device memory. Every back end reads this one layout.
//!
//! A matrix is a run of *tiles* of 16 rows, the last one padded with zeros. A tile is a run of *chunks* of eight
//! *groups*, the last chunk holding the groups that remain. A group is 32 columns of a quantized type, or 16 bytes a
//! row of a float type (padded with zeros). A chunk is a run of planes, in this order:
//!
//! | plane | how many | indexed by | element |
//! |---|---|---|---|
//! | code | [`Layout::code_planes`] | group, row | `u32` |
//! | scale | [`Layout::scale_planes`] | group, row | [`Layout::scale_bytes`] |
//! | chunk scale | one, for two-level scales | row | [`Layout::chunk_scale_bytes`] |
//!
//! So 64 bytes of a code plane are the same four columns of 16 rows, which is one AVX-512 dot product, and a
//! plane of a whole chunk is 512 bytes, which is one 16-byte load by each of 32 GPU lanes.
//!
//! Write a group's column as `4 * quad + byte`, with `quad` in 0..8. Its code is in byte `byte` of these words:
//!
//! | bits | where |
//! |---|---|
//! | 2, 3 | The low two bits are pair `quad / 2` of plane `quad % 2` |
//! | 3 | Bit 2 is bit `quad` of plane 2 |
//! | 4, 5, 6 | The low four bits are nibble `quad / 4` of plane `quad % 4` |
//! | 5, 6 | Bit 4 is bit `quad` of plane 4 |
//! | 6 | Bit 5 is bit `quad` of plane 5 |
//! | 8 | Plane `quad`, in two's complement |
//!
//! Float groups hold their columns in order, across their four planes.

use crate::WeightType;

/// The rows of a tile.
pub const TILE_ROWS: usize = 16;
/// The groups of a whole chunk.
pub const CHUNK_GROUPS: usize = 8;
/// The columns of a quantized group, and of a block of quantized activations.
pub const GROUP_CODES: usize = 32;
/// Tiles start on cache lines.
const TILE_ALIGNMENT: usize = 64;

/// How a code becomes a weight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scales {
    /// `d * (code - zero_point)`. The scale plane holds `d` as f16.
    Symmetric,
    /// `d * code + m`. The two scale planes hold `d` and `m` as f16.
    Affine,
    /// `d * s * code - dmin * m`. The scale plane holds the bytes `s`, `m`, and the chunk scale the f16s `d`, `dmin`.
    TwoLevelAffine,
    /// `d * s * (code - zero_point)`. The scale plane holds a signed byte `s` for each half of the group, and the
    /// chunk scale `d` as f16.
    TwoLevelHalves,
    /// `d * s * code - dmin * m`. The scale plane holds a byte for each half of the group, with `s` in its low nibble
    /// and `m` in its high one, and the chunk scale the f16s `d`, `dmin`.
    TwoLevelAffineHalves,
    /// `d * s * table[code]`. The scale plane holds the signed byte `s`, and the chunk scale `d` as f16.
    TwoLevel,
    /// `2^(e - 128) * table[code]`. The scale plane holds the byte `e`.
    Exponent,
}

impl Scales {
    /// Whether a weight has a term that its code does not multiply.
    #[inline]
    pub const fn has_minimum(self) -> bool {
        matches!(self, Self::Affine | Self::TwoLevelAffine | Self::TwoLevelAffineHalves)
    }

    /// Whether each half of a group has scales of its own.
    #[inline]
    pub const fn has_halves(self) -> bool {
        matches!(self, Self::TwoLevelHalves | Self::TwoLevelAffineHalves)
    }
}

/// The values that 4-bit codes stand for, where they are not evenly spaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Table {
    /// Those of IQ4_NL and IQ4_XS.
    Iq4,
    /// Twice the floats of two exponent bits and one mantissa bit.
    E2m1,
}

/// What the planes of a packed matrix hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layout {
    /// f32 weights.
    F32,
    /// f16 weights.
    F16,
    /// bf16 weights.
    BF16,
    /// Integer codes of 2 to 6 or 8 bits. With a table, a code is an index and the table's entry takes its place.
    Codes {
        /// The bits of a code.
        bits: usize,
        /// How a code becomes a weight.
        scales: Scales,
        /// What the codes index, if they are indices.
        table: Option<Table>,
    },
}

impl Layout {
    /// The layout that a file's type is repacked into.
    pub const fn of(weight_type: WeightType) -> Self {
        let (bits, scales) = match weight_type {
            WeightType::F32 => return Self::F32,
            WeightType::F16 => return Self::F16,
            WeightType::BF16 => return Self::BF16,
            WeightType::Q4_0 => (4, Scales::Symmetric),
            WeightType::Q4_1 => (4, Scales::Affine),
            WeightType::Q5_0 => (5, Scales::Symmetric),
            WeightType::Q5_1 => (5, Scales::Affine),
            WeightType::Q8_0 => (8, Scales::Symmetric),
            WeightType::Q4_K => (4, Scales::TwoLevelAffine),
            WeightType::Q5_K => (5, Scales::TwoLevelAffine),
            WeightType::Q6_K => (6, Scales::TwoLevelHalves),
            WeightType::Q2_K => (2, Scales::TwoLevelAffineHalves),
            WeightType::Q3_K => (3, Scales::TwoLevelHalves),
            WeightType::IQ4_NL => (4, Scales::Symmetric),
            WeightType::IQ4_XS => (4, Scales::TwoLevel),
            WeightType::MXFP4 => (4, Scales::Exponent),
        };
        let table = match weight_type {
            WeightType::IQ4_NL | WeightType::IQ4_XS => Some(Table::Iq4),
            WeightType::MXFP4 => Some(Table::E2m1),
            _ => None,
        };
        Self::Codes { bits, scales, table }
    }

    /// The value of each code, if codes are indices.
    #[inline]
    pub const fn table(self) -> Option<[i8; 16]> {
        match self {
            Self::Codes { table: Some(Table::Iq4), .. } => {
                Some([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
            }
            Self::Codes { table: Some(Table::E2m1), .. } => {
                Some([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
            }
            _ => None,
        }
    }

    /// The bits of a code that lie side by side, as field `quad / low_bits` of plane `quad % low_bits`. Each higher
    /// bit `b` is bit `quad` of plane `b`.
    #[inline]
    pub const fn low_bits(self) -> usize {
        match self {
            Self::Codes { bits: ..4, .. } => 2,
            Self::Codes { bits: ..8, .. } => 4,
            _ => 8,
        }
    }

    /// Whether the layout holds integer codes.
    #[inline]
    pub const fn is_quantized(self) -> bool {
        matches!(self, Self::Codes { .. })
    }

    /// The code that stands for zero, where scales have no minimum.
    #[inline]
    pub const fn zero_point(self) -> usize {
        match self {
            Self::Codes { bits: bits @ ..8, scales: Scales::Symmetric | Scales::TwoLevelHalves, table: None } => {
                1 << (bits - 1)
            }
            _ => 0,
        }
    }

    /// The columns of a group.
    #[inline]
    pub const fn group_columns(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 8,
            Self::Codes { .. } => GROUP_CODES,
        }
    }

    /// The `u32` words of code that a group has for each row.
    #[inline]
    pub const fn code_planes(self) -> usize {
        match self {
            Self::Codes { bits, .. } => bits,
            _ => 4,
        }
    }

    /// The elements of scale that a group has for each row.
    #[inline]
    pub const fn scale_planes(self) -> usize {
        match self {
            Self::Codes { scales: Scales::Affine, .. } => 2,
            Self::Codes { .. } => 1,
            _ => 0,
        }
    }

    /// The bytes of an element of a scale plane.
    #[inline]
    pub const fn scale_bytes(self) -> usize {
        match self {
            Self::Codes { scales: Scales::TwoLevel | Scales::Exponent, .. } => 1,
            _ => 2,
        }
    }

    /// The bytes of scale that a chunk ends with for each row.
    #[inline]
    pub const fn chunk_scale_bytes(self) -> usize {
        match self {
            Self::Codes { scales: Scales::TwoLevelAffine | Scales::TwoLevelAffineHalves, .. } => 4,
            Self::Codes { scales: Scales::TwoLevelHalves | Scales::TwoLevel, .. } => 2,
            _ => 0,
        }
    }

    /// Whether a chunk ends with a scale for each row.
    #[inline]
    pub const fn has_chunk_scales(self) -> bool {
        self.chunk_scale_bytes() > 0
    }

    /// The groups in a row of `columns`.
    #[inline]
    pub const fn groups(self, columns: usize) -> usize {
        columns.div_ceil(self.group_columns())
    }

    /// The chunks in a row of `columns`.
    pub const fn chunks(self, columns: usize) -> usize {
        self.groups(columns).div_ceil(CHUNK_GROUPS)
    }

    /// The byte at which a code plane starts in a chunk of `groups`.
    #[inline]
    pub const fn code_offset(self, groups: usize, plane: usize) -> usize {
        plane * groups * TILE_ROWS * size_of::<u32>()
    }

    /// The byte at which a scale plane starts in a chunk of `groups`.
    #[inline]
    pub const fn scale_offset(self, groups: usize, plane: usize) -> usize {
        self.code_offset(groups, self.code_planes()) + plane * groups * TILE_ROWS * self.scale_bytes()
    }

    /// The byte at which the chunk scales start in a chunk of `groups`.
    #[inline]
    pub const fn chunk_scale_offset(self, groups: usize) -> usize {
        self.scale_offset(groups, self.scale_planes())
    }

    /// The bytes of a chunk of `groups`.
    #[inline]
    pub const fn chunk_bytes(self, groups: usize) -> usize {
        self.chunk_scale_offset(groups) + TILE_ROWS * self.chunk_scale_bytes()
    }

    /// The bytes from one tile to the next.
    pub const fn tile_bytes(self, columns: usize) -> usize {
        let (whole, rest) = (self.groups(columns) / CHUNK_GROUPS, self.groups(columns) % CHUNK_GROUPS);
        let tail = if rest == 0 { 0 } else { self.chunk_bytes(rest) };
        (whole * self.chunk_bytes(CHUNK_GROUPS) + tail).next_multiple_of(TILE_ALIGNMENT)
    }
}

#[cfg(test)]
mod tests {
    use crate::{MatrixShape, WeightType};

    #[test]
    fn packing_adds_under_five_percent() {
        for weight_type in WeightType::ALL {
            for columns in [576, 768, 896, 4096, 18944] {
                let shape = MatrixShape::new(weight_type, 1024, columns);
                if shape.validate("test").is_ok() {
                    assert!(shape.packed_bytes() * 100 < shape.file_bytes() * 105, "{shape}");
                }
            }
        }
    }
}
