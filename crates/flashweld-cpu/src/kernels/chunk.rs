//! Unpacks the planes of a tile into vectors, a row to a lane.

use std::marker::PhantomData;

use bytemuck::{Pod, cast};
use flashweld_core::{
    WeightType,
    layout::{CHUNK_GROUPS, Layout, Scales, Table},
};

use crate::{
    memory::LINE,
    simd::{LANES, Retention, Simd},
};

/// Evaluates `$body` with the constant `$type` as the place of a weight type in [`WeightType::ALL`].
macro_rules! with_type {
    ($weight_type:expr, $type:ident => $body:expr) => {
        with_type!($weight_type, $type => $body;
            F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K Q2_K Q3_K IQ4_NL IQ4_XS MXFP4)
    };
    ($weight_type:expr, $type:ident => $body:expr; $($name:ident)*) => {
        match $weight_type {
            $(flashweld_core::WeightType::$name => {
                const $type: usize = flashweld_core::WeightType::$name as usize;
                $body
            })*
        }
    };
}
pub(super) use with_type;

/// Up to eight groups of a tile whose type is `WeightType::ALL[TYPE]`.
pub(super) struct Chunk<'a, S, const TYPE: usize> {
    pub simd: S,
    start: *const u8,
    /// Its first group's place in the tile.
    pub first: usize,
    pub groups: usize,
    tile: PhantomData<&'a [u8]>,
}

/// What turns the codes of a group into weights: `factor * (code - middle) + minimum`.
pub(super) struct GroupScales<S: Simd> {
    /// That of each half.
    pub factors: [S::Floats; 2],
    /// That of the whole group, and what its second half has beyond that.
    pub minimums: [S::Floats; 2],
}

impl<'a, S: Simd, const TYPE: usize> Chunk<'a, S, TYPE> {
    pub const LAYOUT: Layout = Layout::of(WeightType::ALL[TYPE]);
    /// The bits of an unpacked code. Without a minimum, the middle of their range stands for zero.
    pub const BITS: usize = match Self::LAYOUT {
        Layout::Codes { table: Some(Table::Iq4), .. } => 8,
        Layout::Codes { table: Some(Table::E2m1), .. } => 5,
        Layout::Codes { scales: Scales::TwoLevelAffineHalves, .. } => 6,
        layout => layout.code_planes(),
    };
    /// Whether unpacked codes are signed bytes instead, which they are where that costs nothing and the set takes them.
    pub const SIGNED: bool = S::SIGNED_DOTS && (Self::BITS == 8 || Self::LAYOUT.table().is_some());
    /// Float layouts have none, and never ask.
    pub const SCALES: Scales = match Self::LAYOUT {
        Layout::Codes { scales, .. } => scales,
        _ => Scales::Symmetric,
    };
    /// Whether the halves of a group have different factors. Q2_K's small scales go into its unpacked codes instead,
    /// once for all tokens.
    pub const HALF_FACTORS: bool = matches!(Self::SCALES, Scales::TwoLevelHalves);
    /// How many of [`GroupScales::minimums`] count.
    pub const MINIMUMS: usize = Self::SCALES.has_minimum() as usize * (1 + Self::SCALES.has_halves() as usize);
    const BYTES: usize = Self::LAYOUT.chunk_bytes(CHUNK_GROUPS);

    /// The chunk that starts at group `first` of a tile of `groups`.
    #[inline(always)]
    pub fn new(simd: S, tile: &'a [u8], first: usize, groups: usize) -> Self {
        const { assert!(WeightType::ALL[TYPE] as usize == TYPE) };
        let groups = CHUNK_GROUPS.min(groups - first);
        let bytes = &tile[first / CHUNK_GROUPS * Self::BYTES..][..Self::LAYOUT.chunk_bytes(groups)];
        Self { simd, start: bytes.as_ptr(), first, groups, tile: PhantomData }
    }

    /// Element `index` of the plane at `offset`. Callers name only planes of the layout and groups of the chunk.
    #[inline(always)]
    fn read<T: Pod>(&self, offset: usize, index: usize) -> T {
        debug_assert!(offset + (index + 1) * size_of::<T>() <= Self::LAYOUT.chunk_bytes(self.groups));
        // SAFETY: `new` checked that the tile holds every plane of `groups` groups.
        unsafe { self.start.add(offset).cast::<T>().add(index).read_unaligned() }
    }

    #[inline(always)]
    fn code_plane(&self, plane: usize, group: usize) -> S::Ints {
        self.read(Self::LAYOUT.code_offset(self.groups, plane), group)
    }

    #[inline(always)]
    fn scale_plane<T: Pod>(&self, plane: usize, group: usize) -> T {
        self.read(Self::LAYOUT.scale_offset(self.groups, plane), group)
    }

    /// Fetches one group's worth of the bytes that lie `distance` ahead, in address order.
    #[inline(always)]
    pub fn fetch_ahead(&self, group: usize, distance: usize, retention: Retention) {
        let share = Self::BYTES / CHUNK_GROUPS;
        for line in 0..share.div_ceil(LINE) {
            retention.prefetch(self.start.wrapping_add(distance + group * share + line * LINE));
        }
    }

    /// The one or two columns of floats that a plane holds.
    #[inline(always)]
    pub fn floats(&self, plane: usize, group: usize) -> [S::Floats; 2] {
        let (simd, words) = (self.simd, self.code_plane(plane, group));
        match Self::LAYOUT {
            Layout::F16 => self.f16_pair(words),
            Layout::BF16 => cast([simd.shift_left(words, 16), simd.and(words, simd.splat_int(!0xFFFF))]),
            _ => cast([words; 2]),
        }
    }

    #[inline(always)]
    fn f16_pair(&self, words: S::Ints) -> [S::Floats; 2] {
        let [low, high] = self.simd.unzip(words);
        [self.simd.widen_f16(cast(low)), self.simd.widen_f16(cast(high))]
    }

    /// The four quads of one half of a group, as codes of [`Self::BITS`], a code to a byte.
    #[inline(always)]
    pub fn codes(&self, group: usize, half: usize) -> [S::Ints; 4] {
        let first = 4 * half;
        [self.quad(group, first), self.quad(group, first + 1), self.quad(group, first + 2), self.quad(group, first + 3)]
    }

    #[inline(always)]
    fn quad(&self, group: usize, quad: usize) -> S::Ints {
        let (simd, (bits, low)) = (self.simd, const { (Self::LAYOUT.code_planes(), Self::LAYOUT.low_bits()) });
        let plane = self.code_plane(quad % low, group);
        if bits == 8 {
            return if Self::SIGNED { plane } else { simd.xor(plane, self.each_byte(0x80)) };
        }
        let mut codes = simd.byte_field(plane, quad / low * low, low);
        if bits > low {
            let (plane, at) = self.high_bits(group, quad);
            let moved = if at < low { simd.shift_left(plane, low - at) } else { simd.shift_right(plane, at - low) };
            codes = simd.or(codes, simd.and(moved, self.each_byte((1 << bits) - (1 << low))));
        }
        if Self::SCALES == Scales::TwoLevelAffineHalves {
            let scales = simd.widen_u16(self.scale_plane(0, group));
            let scale = simd.and(simd.shift_right(scales, quad / 4 * 8), simd.splat_int(0xF));
            codes = simd.mul_shorts(codes, simd.or(scale, simd.shift_left(scale, 16)));
        }
        match const { raised_table(Self::LAYOUT, if Self::SIGNED { None } else { Some(Self::BITS) }) } {
            Some(table) => simd.look_up(table, codes),
            None => codes,
        }
    }

    /// Bytes that hold a quad's bits above the low ones side by side, and the place of the first.
    #[inline(always)]
    fn high_bits(&self, group: usize, quad: usize) -> (S::Ints, usize) {
        let (simd, lowest) = (self.simd, self.code_plane(Self::LAYOUT.low_bits(), group));
        if Self::LAYOUT.code_planes() < 6 {
            return (lowest, quad);
        }
        // The even quads share one interleaving of the two planes, and the odd quads another.
        let (fifth, sixth) =
            (simd.shift_right(lowest, quad % 2), simd.shift_left(self.code_plane(5, group), 1 - quad % 2));
        (simd.or(simd.and(fifth, self.each_byte(0x55)), simd.and(sixth, self.each_byte(0xAA))), quad - quad % 2)
    }

    #[inline(always)]
    fn each_byte(&self, byte: u8) -> S::Ints {
        self.simd.splat_int(i32::from_le_bytes([byte; 4]))
    }

    /// What multiplies the groups' scales, and what multiplies their minimums.
    #[inline(always)]
    pub fn chunk_scales(&self) -> [S::Floats; 2] {
        let (simd, offset) = (self.simd, Self::LAYOUT.chunk_scale_offset(self.groups));
        match Self::LAYOUT.chunk_scale_bytes() {
            0 => [simd.splat(1.0); 2],
            2 => [simd.widen_f16(self.read(offset, 0)); 2],
            _ => {
                let [scale, minimum] = self.f16_pair(self.read(offset, 0));
                [scale, simd.sub(simd.splat(0.0), minimum)]
            }
        }
    }

    #[inline(always)]
    pub fn group_scales(&self, [d, dmin]: [S::Floats; 2], group: usize) -> GroupScales<S> {
        let (simd, zero) = (self.simd, self.simd.splat(0.0));
        let words = match Self::LAYOUT.scale_bytes() {
            1 => simd.widen_u8(self.scale_plane(0, group)),
            _ => simd.widen_u16(self.scale_plane::<[u16; LANES]>(0, group)),
        };
        let (mut factors, mut minimums) = ([zero; 2], [zero; 2]);
        for half in 0..2 {
            (factors[half], minimums[half]) = match Self::SCALES {
                Scales::Symmetric => (simd.widen_f16(self.scale_plane(0, group)), zero),
                Scales::Affine => {
                    (simd.widen_f16(self.scale_plane(0, group)), simd.widen_f16(self.scale_plane(1, group)))
                }
                Scales::TwoLevelAffine => (self.field(words, 0, 8, d), self.field(words, 8, 8, dmin)),
                Scales::TwoLevelAffineHalves => (d, self.field(words, 8 * half + 4, 4, dmin)),
                Scales::TwoLevelHalves => (self.signed_byte(words, half, d), zero),
                Scales::TwoLevel => (self.signed_byte(words, 0, d), zero),
                Scales::Exponent => {
                    // The second is the larger only for the two powers that are subnormal.
                    let normal = simd.shift_left(simd.add_ints(words, simd.splat_int(-1)), 23);
                    let subnormal = simd.shift_left(simd.add_ints(words, simd.splat_int(1)), 21);
                    (simd.max(cast(normal), cast(subnormal)), zero)
                }
            };
        }
        GroupScales { factors, minimums: [minimums[0], simd.sub(minimums[1], minimums[0])] }
    }

    /// `factor` times the unsigned field of `bits` at `shift`.
    #[inline(always)]
    fn field(&self, words: S::Ints, shift: usize, bits: usize, factor: S::Floats) -> S::Floats {
        let simd = self.simd;
        simd.mul(simd.to_floats(simd.and(simd.shift_right(words, shift), simd.splat_int((1 << bits) - 1))), factor)
    }

    /// `factor` times a signed byte.
    #[inline(always)]
    fn signed_byte(&self, words: S::Ints, byte: usize, factor: S::Floats) -> S::Floats {
        let simd = self.simd;
        simd.mul(simd.to_floats(simd.shift_right_signed(simd.shift_left(words, 24 - 8 * byte), 24)), factor)
    }
}

/// A layout's table, moved up to the middle of the range of `bits` if there are any.
const fn raised_table(layout: Layout, bits: Option<usize>) -> Option<[u8; 16]> {
    let Some(values) = layout.table() else { return None };
    let middle = if let Some(bits) = bits { 1 << (bits - 1) } else { 0 };
    let (mut table, mut index) = ([0; 16], 0);
    while index < 16 {
        table[index] = (values[index] as u8).wrapping_add(middle);
        index += 1;
    }
    Some(table)
}
