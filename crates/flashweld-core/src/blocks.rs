//! Reads ggml's block formats as the words of [`crate::layout`]. A new type costs an arm of [`read_group`],
//! and one of [`read_chunk_scale`] if its scales have two levels.

use std::array::from_fn;

use crate::WeightType;

const LOW_NIBBLES: u32 = 0x0F0F_0F0F;
const LOW_PAIRS: u32 = 0x0303_0303;
const LOW_BITS: u32 = 0x0101_0101;

/// One row's part of a group: a word for each code plane and each scale plane.
#[derive(Clone, Copy, Default)]
pub(crate) struct Group {
    pub codes: [u32; 8],
    pub scales: [u16; 2],
}

/// Group `index` of the bytes of one row's part of a chunk.
#[inline(always)]
pub(crate) fn read_group(weight_type: WeightType, bytes: &[u8], index: usize) -> Group {
    let block = || &bytes[index * weight_type.block_bytes()..][..weight_type.block_bytes()];
    match weight_type {
        WeightType::F32 | WeightType::F16 | WeightType::BF16 => {
            Group::new(&bytes[16 * index..bytes.len().min(16 * (index + 1))], [0, 0])
        }
        WeightType::MXFP4 => Group::new(&block()[1..], [block()[0].into(), 0]),
        WeightType::Q4_0 | WeightType::IQ4_NL | WeightType::Q8_0 => Group::new(&block()[2..], [short(block(), 0), 0]),
        WeightType::Q4_1 => Group::new(&block()[4..], [short(block(), 0), short(block(), 2)]),
        WeightType::Q5_0 => Group::new(&block()[6..], [short(block(), 0), 0]).with_fifth_bits(word(block(), 2)),
        WeightType::Q5_1 => {
            Group::new(&block()[8..], [short(block(), 0), short(block(), 2)]).with_fifth_bits(word(block(), 4))
        }
        WeightType::Q4_K | WeightType::Q5_K => k_affine_group(bytes, index, weight_type == WeightType::Q5_K),
        WeightType::Q6_K => q6_k_group(bytes, index),
        WeightType::Q2_K => Group::from_pairs(&bytes[16..80], index, short(bytes, 2 * index)),
        WeightType::Q3_K => q3_k_group(bytes, index),
        WeightType::IQ4_XS => iq4_xs_group(bytes, index),
    }
}

/// The chunk scale in those bytes, if the type has one.
#[inline(always)]
pub(crate) fn read_chunk_scale(weight_type: WeightType, bytes: &[u8]) -> u32 {
    match weight_type {
        WeightType::Q4_K | WeightType::Q5_K => word(bytes, 0),
        WeightType::Q6_K => short(bytes, 208).into(),
        WeightType::Q2_K => word(bytes, 80),
        WeightType::Q3_K => short(bytes, 108).into(),
        WeightType::IQ4_XS => short(bytes, 0).into(),
        _ => 0,
    }
}

impl Group {
    /// A group whose code words are already in plane order.
    #[inline(always)]
    fn new(code_bytes: &[u8], scales: [u16; 2]) -> Self {
        let mut padded = [0; 32];
        padded[..code_bytes.len()].copy_from_slice(code_bytes);
        Self { codes: from_fn(|plane| word(&padded, 4 * plane)), scales }
    }

    /// A group from 32 bytes that each hold one column's low four bits at `shift`.
    #[inline(always)]
    fn from_nibbles(bytes: &[u8], shift: usize, scales: [u16; 2]) -> Self {
        let nibbles = |quad: usize| (word(bytes, 4 * quad) >> shift) & LOW_NIBBLES;
        Self { codes: from_fn(|plane| if plane < 4 { nibbles(plane) | nibbles(plane + 4) << 4 } else { 0 }), scales }
    }

    /// Group `index` of 256 two-bit codes, in which each run of 32 bytes holds four groups.
    #[inline(always)]
    fn from_pairs(bytes: &[u8], index: usize, scales: u16) -> Self {
        let mut group = Self { scales: [scales, 0], ..Self::default() };
        for quad in 0..8 {
            let pairs = (word(bytes, index / 4 * 32 + 4 * quad) >> (index % 4 * 2)) & LOW_PAIRS;
            group.codes[quad % 2] |= pairs << (quad / 2 * 2);
        }
        group
    }

    /// Adds bit 4 of each code, which is bit `column` of `bits`.
    #[inline(always)]
    fn with_fifth_bits(mut self, bits: u32) -> Self {
        // The multiplication spreads a quad's four bits over four bytes.
        let spread = |quad: usize| (((bits >> (4 * quad)) & 0xF) * 0x0020_4081) & LOW_BITS;
        self.codes[4] = (0..8).fold(0, |plane, quad| plane | spread(quad) << quad);
        self
    }
}

/// The plane of one high bit, from 32 bytes that each hold one column's bit at `shift`.
#[inline(always)]
fn bit_plane(bytes: &[u8], shift: usize) -> u32 {
    (0..8).fold(0, |plane, quad| plane | ((word(bytes, 4 * quad) >> shift) & LOW_BITS) << quad)
}

/// Q4_K and Q5_K: two f16s, twelve bytes of 6-bit scales and minimums, Q5_K's 32 bytes of high bits, the nibbles.
#[inline(always)]
fn k_affine_group(block: &[u8], index: usize, five_bits: bool) -> Group {
    let packed = &block[4..16];
    let scale_and_minimum = if index < 4 {
        [packed[index] & 63, packed[index + 4] & 63]
    } else {
        [(packed[index + 4] & 15) | (packed[index - 4] >> 6) << 4, (packed[index + 4] >> 4) | (packed[index] >> 6) << 4]
    };
    let nibbles = &block[block.len() - 128 + index / 2 * 32..];
    let mut group = Group::from_nibbles(nibbles, index % 2 * 4, [u16::from_le_bytes(scale_and_minimum), 0]);
    if five_bits {
        group.codes[4] = bit_plane(&block[16..48], index);
    }
    group
}

/// Q6_K: 128 bytes of nibbles, 64 of high bit pairs, 16 signed scales and an f16, arranged in two halves.
#[inline(always)]
fn q6_k_group(block: &[u8], index: usize) -> Group {
    let (half, quarter) = (index / 4, index % 4);
    let nibbles = &block[half * 64 + quarter % 2 * 32..];
    let mut group = Group::from_nibbles(nibbles, quarter / 2 * 4, [short(block, 192 + 2 * index), 0]);
    let high = &block[128 + half * 32..];
    group.codes[4] = bit_plane(high, 2 * quarter);
    group.codes[5] = bit_plane(high, 2 * quarter + 1);
    group
}

/// Q3_K: 32 bytes of high bits, 64 of bit pairs, the nibbles and then the bit pairs of 16 scales, and an f16.
#[inline(always)]
fn q3_k_group(block: &[u8], index: usize) -> Group {
    let scale = |at: usize| signed_scale(block[96 + at % 8] >> (at / 8 * 4), block[104 + at % 4] >> (at / 4 * 2));
    let scales = u16::from_le_bytes([scale(2 * index), scale(2 * index + 1)]);
    let mut group = Group::from_pairs(&block[32..96], index, scales);
    group.codes[2] = bit_plane(block, index);
    group
}

/// IQ4_XS: an f16, the bit pairs and then the nibbles of 8 scales, and 16 bytes of codes for each group.
#[inline(always)]
fn iq4_xs_group(block: &[u8], index: usize) -> Group {
    let scale = signed_scale(block[4 + index / 2] >> (index % 2 * 4), block[2 + index / 4] >> (index % 4 * 2));
    Group::new(&block[8 + 16 * index..][..16], [scale.into(), 0])
}

/// The two's complement of a 6-bit scale that is stored with 32 added, as a low nibble and a high pair of bits.
#[inline(always)]
fn signed_scale(nibble: u8, pair: u8) -> u8 {
    (nibble & 15 | (pair & 3) << 4).wrapping_sub(32)
}

#[inline(always)]
fn short(bytes: &[u8], at: usize) -> u16 {
    u16::from_le(bytemuck::pod_read_unaligned(&bytes[at..at + 2]))
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le(bytemuck::pod_read_unaligned(&bytes[at..at + 4]))
}
