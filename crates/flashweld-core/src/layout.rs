//! How weights lie in device memory. Every back end reads this one layout.
//!
//! A matrix is a run of *tiles* of 16 rows, the last one padded with zeros. A tile is a run of *chunks* of eight
//! *groups*, the last chunk holding the groups that remain. A group is 32 columns of a quantized type, or 16 bytes a
//! row of a float type (padded with zeros). A chunk is a run of planes, in this order:
//!
//! | plane | how many | indexed by | element |
//! |---|---|---|---|
//! | code | [`Layout::code_planes`] | group, row | `u32` |
//! | scale | [`Layout::scale_planes`] | group, row | `u16` |
//! | chunk scale | one, for two-level scales | row | `u32` |
//!
//! So 64 bytes of a code plane are the same four columns of 16 rows, which is one AVX-512 dot product, and a
//! plane of a whole chunk is 512 bytes, which is one 16-byte load by each of 32 GPU lanes.
//!
//! Write a group's column as `4 * quad + byte`, with `quad` in 0..8. Its code is in byte `byte` of these words:
//!
//! | bits | where |
//! |---|---|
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
    /// chunk scale `d` as f32.
    TwoLevelHalves,
}

/// What the planes of a packed matrix hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the float layouts are named for their element")]
pub enum Layout {
    F32,
    F16,
    BF16,
    /// Integer codes of 4, 5, 6 or 8 bits.
    Codes {
        bits: usize,
        scales: Scales,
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
        };
        Self::Codes { bits, scales }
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
            Self::Codes { bits: bits @ ..8, scales: Scales::Symmetric | Scales::TwoLevelHalves } => 1 << (bits - 1),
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

    /// The `u16` words of scale that a group has for each row.
    #[inline]
    pub const fn scale_planes(self) -> usize {
        match self {
            Self::Codes { scales: Scales::Affine, .. } => 2,
            Self::Codes { .. } => 1,
            _ => 0,
        }
    }

    /// Whether a chunk ends with a `u32` of scale for each row.
    #[inline]
    pub const fn has_chunk_scales(self) -> bool {
        matches!(self, Self::Codes { scales: Scales::TwoLevelAffine | Scales::TwoLevelHalves, .. })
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
        self.code_offset(groups, self.code_planes()) + plane * groups * TILE_ROWS * size_of::<u16>()
    }

    /// The byte at which the chunk scales start in a chunk of `groups`.
    #[inline]
    pub const fn chunk_scale_offset(self, groups: usize) -> usize {
        self.scale_offset(groups, self.scale_planes())
    }

    /// The bytes of a chunk of `groups`.
    #[inline]
    pub const fn chunk_bytes(self, groups: usize) -> usize {
        self.chunk_scale_offset(groups) + self.has_chunk_scales() as usize * TILE_ROWS * size_of::<u32>()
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
            for columns in [576, 896, 4096, 18944] {
                let shape = MatrixShape::new(weight_type, 1024, columns);
                if shape.validate("test").is_ok() {
                    assert!(shape.packed_bytes() * 100 < shape.file_bytes() * 105, "{shape}");
                }
            }
        }
    }
}
