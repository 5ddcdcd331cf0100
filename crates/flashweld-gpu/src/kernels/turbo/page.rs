//! One head's part of a coded page, in the order in which `mma.sync` wants it.
//!
//! It is 64 f16 scales, token `8 * j + g` at `8 * g + j`, and then a *run* for each 16 dimensions. A run is `bits` words for
//! each of 32 lanes, and for keys 16 f16s of the mean. A lane's 32 codes are its share of four 16 × 16 left operands, one
//! for each 16 tokens. Keys are tokens by dimensions, and values dimensions by tokens. An operand is two *halves* of four
//! *bytes*: bytes 0 and 2 are in its upper rows, and bytes 1 and 3 in its lower rows.
//!
//! | bits | operand `m`, half `h`, byte `b` |
//! |---|---|
//! | 4 | Nibble `4h + b` of word `m`, so that a half is the selector of a byte permute |
//! | 3 | The same, but operand 3 has bit `i` in the top bit of that nibble of word `i` |
//! | 5, 6 | Nibble `2b + h` of word `m`; the high bits are field `2m + h` of byte `b` of the words that follow |
//! | 8 | Byte `b` of word `2m + h` |

use cubecl::prelude::*;
use flashweld_core::{
    attention::Dtype,
    kv::{KvCode, Side},
    op::PAGE_TOKENS,
    turbo::Codebook,
};

use crate::kernels::{
    F4, U2, U4,
    collective::{pick, unit, unpack_halves, unpack_pair, vector2, vector4},
    ptx,
};

/// The dimensions of a run.
pub const RUN_DIMS: usize = 16;
/// The words of a page's scales.
pub const SCALE_WORDS: usize = PAGE_TOKENS / 2;

/// One head's part of a page of one side.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub code: KvCode,
    pub side: Side,
    pub dim: usize,
}

impl Part {
    pub fn exact(self) -> Self {
        Self { code: self.code.exact(), ..self }
    }

    pub fn words(&self) -> usize {
        self.code.part_bytes(self.side, self.dim) / 4
    }

    pub fn runs(&self) -> usize {
        self.dim / RUN_DIMS
    }

    pub fn has_mean(&self) -> bool {
        self.side == Side::Keys
    }

    /// The words of a run's codes.
    pub fn code_words(&self) -> usize {
        32 * self.code.bits()
    }

    /// The word at which a run starts.
    pub fn run_start(&self, run: usize) -> usize {
        SCALE_WORDS + run * self.run_words()
    }

    pub fn run_words(&self) -> usize {
        self.code_words() + if self.has_mean() { RUN_DIMS / 2 } else { 0 }
    }

    /// The pieces that a code is stored in.
    pub fn fields(&self) -> usize {
        match self.code.bits() {
            3 => 3,
            5 | 6 => 2,
            _ => 1,
        }
    }

    /// The bits from one byte's code to the next.
    fn byte_stride(&self) -> usize {
        if self.code.bits() <= 4 { 4 } else { 8 }
    }

    pub fn book(&self) -> &'static Codebook {
        Codebook::of(self.code).expect("the side is coded")
    }

    /// The levels of four codes, a byte each.
    fn level_word(&self, word: usize) -> u32 {
        let level = |code: usize| if code < 1 << self.code.bits() { self.book().level(code as _) } else { 0 };
        u32::from_le_bytes(std::array::from_fn(|byte| level(4 * word + byte)))
    }
}

/// Where a piece of a code is: `(code >> first_bit) & mask` is at bit `shift` of a word.
#[derive(CubeType)]
pub struct Field {
    pub run: usize,
    /// The word among the run's codes.
    pub word: usize,
    pub shift: u32,
    pub first_bit: u32,
    pub mask: u32,
}

#[cube]
pub fn field(token: usize, dim: usize, #[comptime] index: usize, #[comptime] part: Part) -> Field {
    let keys = comptime![part.side == Side::Keys];
    let operand = token / 16;
    let lane = if keys { token % 8 * 4 + dim % 16 / 4 } else { dim % 16 / 2 * 4 + token % 8 / 2 };
    let half = if keys { dim % 4 / 2 } else { token % 16 / 8 };
    let byte = if keys { token % 16 / 8 + dim % 2 * 2 } else { dim % 2 + token % 2 * 2 };

    field_at(dim / RUN_DIMS, lane, operand, half, byte, index, part)
}

#[cube]
fn field_at(
    run: usize,
    lane: usize,
    operand: usize,
    half: usize,
    byte: usize,
    #[comptime] index: usize,
    #[comptime] part: Part,
) -> Field {
    let bits = comptime![part.code.bits()];
    let mut word = operand;
    let mut shift = 16 * half + 4 * byte;
    if comptime![bits == 3] {
        word = select(operand == 3, index, operand);
        shift += select(operand == 3, 3usize, index);
    } else if comptime![bits == 8] {
        word = 2 * operand + half;
        shift = 8 * byte;
    } else if comptime![bits > 4 && index == 0] {
        shift = 8 * byte + 4 * half;
    } else if comptime![bits > 4] {
        let place = (2 * operand + half) * comptime![bits - 4];
        word = 4 + place / 8;
        shift = 8 * byte + place % 8;
    }
    let (first_bit, width) = comptime![match (bits, index) {
        (3, _) => (index, 1),
        (8, _) => (0, 8),
        (_, 0) => (0, 4),
        _ => (4, bits - 4),
    }];
    Field {
        run,
        word: lane * bits + word,
        shift: shift as u32,
        first_bit: comptime![first_bit as u32].runtime(),
        mask: comptime![(1u32 << width) - 1].runtime(),
    }
}

/// The word at which a quad of the mean starts.
#[cube]
pub fn mean_word(quad: usize, #[comptime] part: Part) -> usize {
    comptime![part.run_start(0) + part.code_words()] + quad / 4 * comptime![part.run_words()] + quad % 4 * 2
}

/// The four 16-bit floats of two words.
#[cube]
pub fn unpack_quad(low: u32, high: u32, #[comptime] dtype: Dtype) -> F4 {
    let (low, high) = (unpack_pair(low, dtype), unpack_pair(high, dtype));
    vector4::<f32>(low.extract(0usize), low.extract(1usize), high.extract(0usize), high.extract(1usize))
}

#[cube]
fn load_halves(pool: &[u32], word: usize, #[comptime] dtype: Dtype) -> F4 {
    unpack_quad(pool[word], pool[word + 1], dtype)
}

/// A quad of a token of the part at word `start`, one element at a time. A coded one is still rotated.
#[cube]
pub fn load_quad(pool: &[u32], start: usize, token: usize, quad: usize, #[comptime] part: Part) -> F4 {
    if comptime![part.code.is_coded()] {
        let scales = unpack_halves(pool[start + token % 8 * 4 + token / 16]);
        let step = select(token % 16 < 8, scales.extract(0usize), scales.extract(1usize)) * comptime![part.book().unit];
        let mut values = F4::new(0.0f32);
        #[unroll]
        for element in 0..4usize {
            let mut code = 0u32;
            #[unroll]
            for index in 0..comptime![part.fields()] {
                let at = field(token, 4 * quad + element, index, part);
                let word = pool[start + SCALE_WORDS + at.run * comptime![part.run_words()] + at.word];
                code |= ((word >> at.shift) & at.mask) << at.first_bit;
            }
            values.insert(element, (f32::cast_from(level(code, part)) - comptime![part.book().zero]) * step);
        }
        if comptime![part.has_mean()] {
            values += load_halves(pool, start + mean_word(quad, part), Dtype::F16);
        }
        values
    } else {
        load_halves(pool, start + token * comptime![part.dim / 2] + 2 * quad, comptime![part.code.dtype()])
    }
}

#[cube]
pub fn level(code: u32, #[comptime] part: Part) -> u32 {
    if comptime![part.book().is_uniform()] {
        code
    } else {
        let mut table = U4::new(0u32);
        #[unroll]
        for word in 0..4usize {
            table.insert(word, comptime![part.level_word(word)].runtime());
        }
        (pick(table, code as usize / 4) >> (code % 4 * 8)) & 0xFF
    }
}

/// The four codes of a half of one of this lane's operands, for [`Levels::of`].
#[cube]
pub fn load_half(
    pool: &[u32],
    start: usize,
    #[comptime] run: usize,
    operand: usize,
    #[comptime] half: usize,
    #[comptime] part: Part,
) -> u32 {
    let mut codes = 0u32;
    #[unroll]
    for index in 0..comptime![part.fields()] {
        let at = field_at(run.runtime(), unit() % 32, operand, half.runtime(), 0usize, index, part);
        let bits = pool[start + comptime![part.run_start(run)] + at.word] >> at.shift;
        let each = comptime![if part.byte_stride() == 4 { 0x1111u32 } else { 0x0101_0101 }];
        codes |= if comptime![part.fields() == 1] { bits } else { (bits & (at.mask * each)) << at.first_bit };
    }
    codes
}

/// Turns codes into floats without a byte permute. A table of 16 in shared memory has no bank conflicts.
#[derive(CubeType)]
pub struct Levels {
    table: Shared<[f32]>,
    #[cube(comptime)]
    part: Part,
}

#[cube]
impl Levels {
    /// The whole cube calls this, and a `sync_cube` must follow.
    pub fn new(#[comptime] part: Part) -> Levels {
        let mut table = Shared::<[f32]>::new_slice(16usize);
        if comptime![part.code.is_coded() && !part.book().is_uniform()] {
            if unit() < 16 {
                table[unit()] = f32::cast_from(level(UNIT_POS_X, part)) - comptime![part.book().zero];
            }
        }
        Levels { table, part }
    }

    /// The level of one of a half's codes, in the codebook's units.
    pub fn of(&self, half: u32, #[comptime] byte: usize) -> f32 {
        let part = comptime![self.part];
        let code = (half >> comptime![(byte * part.byte_stride()) as u32]) & comptime![(1u32 << part.code.bits()) - 1];
        if comptime![part.book().is_uniform()] {
            // The last place of 2²² is a half, which is as fine as the zero is.
            f32::reinterpret(comptime![4_194_304.0f32.to_bits()] | code << 1)
                - comptime![4_194_304.0 + part.book().zero]
        } else {
            self.table[code as usize]
        }
    }
}

/// Looks up the four nibbles at the bottom of `selector` in eight levels. A nibble whose top bit is set gives the sign of
/// a level, which is 0.
#[cube]
fn look_up(selector: u32, #[comptime] first_word: usize, #[comptime] part: Part) -> u32 {
    let low = ptx::in_register(comptime![part.level_word(first_word)]);
    ptx::permute_bytes(low, comptime![part.level_word(first_word + 1)], selector)
}

/// The levels of one half of an operand, a byte each.
#[cube]
fn level_bytes(words: &Array<u32>, #[comptime] operand: usize, #[comptime] half: usize, #[comptime] part: Part) -> u32 {
    let (bits, down) = comptime![(part.code.bits(), 16 * half as u32)];
    if comptime![bits == 8] {
        words[comptime![2 * operand + half]]
    } else if comptime![bits == 4] {
        look_up(words[operand] >> down, 0usize, part) + look_up((words[operand] ^ 0x8888_8888u32) >> down, 2usize, part)
    } else if comptime![bits == 3] {
        let nibbles = if comptime![operand < 3] {
            words[operand] & 0x7777_7777u32
        } else {
            (words[0] >> 3) & 0x1111_1111u32 | (words[1] >> 2) & 0x2222_2222u32 | (words[2] >> 1) & 0x4444_4444u32
        };
        look_up(nibbles >> down, 0usize, part)
    } else {
        let place = comptime![((2 * operand + half) * (bits - 4)) as u32];
        let (left, right) = comptime![(4u32.saturating_sub(place % 8), (place % 8).saturating_sub(4))];
        let high = (words[comptime![4 + place as usize / 8]] << left) >> right;
        (words[operand] >> comptime![4 * half as u32]) & 0x0F0F_0F0Fu32
            | high & comptime![0x1010_1010u32 * ((1 << (bits - 4)) - 1)]
    }
}

/// What an operand's f16s must be multiplied by to give levels.
pub const SUBNORMAL_STEPS: f32 = 16_777_216.0;

/// One of a lane's four operands of a run. Each level is the bits of a subnormal f16, which takes no arithmetic.
#[cube]
pub fn left_operand(words: &Array<u32>, #[comptime] operand: usize, #[comptime] part: Part) -> U4 {
    let first = split_bytes(level_bytes(words, operand, 0usize, part));
    let second = split_bytes(level_bytes(words, operand, 1usize, part));
    vector4::<u32>(first.extract(0usize), first.extract(1usize), second.extract(0usize), second.extract(1usize))
}

#[cube]
fn split_bytes(bytes: u32) -> U2 {
    vector2::<u32>(bytes & 0x00FF_00FFu32, ptx::permute_bytes(bytes, 0u32, 0x4341u32))
}
