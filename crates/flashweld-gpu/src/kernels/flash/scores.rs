//! From dot products to scores: the scale, the soft cap, ALiBi, the mask and the window.

use cubecl::prelude::*;
use flashweld_core::{
    attention::{Dtype, MaskKind},
    operand::Role,
};

use half::f16;

use super::{
    Flash,
    dropout::head_word,
    place,
    sizes::{Size, size},
    tile::{Tile, lane_column, lane_row, visible},
};
use crate::kernels::{
    U4,
    cast::load_element,
    collective::{filled, minus_infinity, tanh_of, transpose_in_fours, unit, unpack_halves, vector4},
    operands::{Setting, operand, read, real_setting, setting},
    ptx,
};

/// One query of one head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Row {
    pub query: usize,
    pub head: usize,
    pub live: bool,
    /// It sees `seen` keys from `first_key`.
    first_key: usize,
    seen: usize,
    own_key: i32,
    slope: f32,
    mask_start: usize,
    pub head_word: u32,
}

#[cube]
fn mask_stride(#[comptime] axis: usize) -> usize {
    setting(comptime![Size::mask_stride(axis)]) as usize
}

/// What a score must still be multiplied by, if the variant defers that.
#[cube]
pub fn outer_scale(#[comptime] config: Flash) -> f32 {
    real_setting(comptime![if config.variant.soft_cap { Size::SoftCap.setting() } else { Setting::Real }])
}

#[cube]
fn tanh(x: f32, #[comptime] config: Flash) -> f32 {
    if comptime![config.has_matrices()] { ptx::fast_tanh(x) } else { tanh_of(x) }
}

/// A product's score as a share of the soft cap.
#[cube]
fn squash(product: f32, #[comptime] config: Flash) -> f32 {
    tanh(product * (real_setting(Setting::Real) / outer_scale(config)), config)
}

/// The soft cap's derivative at a product's scaled score.
#[cube]
pub fn cap_slope(product: f32, #[comptime] config: Flash) -> f32 {
    let share = squash(product, config);
    fma(-share, share, 1.0f32)
}

#[cube]
impl Row {
    pub fn new(tile: &Tile, row: usize, #[comptime] config: Flash) -> Row {
        let (query, head, live) = tile.locate(row);
        let own_key = query as i32 + tile.shift;
        let (first_key, end_key) = visible(own_key, tile.keys);
        let mut slope = 0.0f32;
        if config.variant.alibi {
            slope = read::<f32>(Role::Slopes, head);
        }
        let mask_start = tile.batch * mask_stride(0usize)
            + head * mask_stride(1usize)
            + min(query, size(Size::MaskQueries) - 1) * mask_stride(2usize);
        // In one pass even a row that is not stored adds to the queries' gradient.
        let counts = (comptime![!config.variant.padded_queries] || query < tile.length)
            && (comptime![!config.is_one_pass()] || live);
        let seen = select(counts, end_key - first_key, 0usize);
        let head_word = if config.variant.dropout { head_word(tile.batch, head) } else { 0u32.runtime() };
        Row { query, head, live, first_key, seen, own_key, slope, mask_start, head_word }
    }

    pub fn sees_nothing(&self) -> bool {
        self.seen == 0
    }

    /// The steps that need no mask, for the key `column` past `base`.
    pub fn scaled(&self, product: f32, base: usize, #[comptime] column: usize, #[comptime] config: Flash) -> f32 {
        let mut score = product;
        if config.variant.soft_cap {
            score = squash(score, config);
        }
        if comptime![!config.variant.defers_scale()] {
            score *= outer_scale(config);
        }
        if config.variant.alibi {
            let distance = f32::cast_from(self.own_key - base as i32) - comptime![column as f32];
            score = fma(-self.slope, distance.abs(), score);
        }
        score
    }

    /// Applies the mask, reading one element.
    pub fn masked(&self, score: f32, key: usize, #[comptime] config: Flash) -> f32 {
        let at = self.mask_start + min(key, size(Size::MaskKeys) - 1) * mask_stride(3usize);
        if comptime![config.variant.has_bias()] {
            score + load_element(Role::Bias, at, config.variant.dtype)
        } else if comptime![config.variant.mask.is_some()] {
            select(u32::cast_from(read::<u8>(Role::Mask, at)) != 0, score, minus_infinity(config.target))
        } else {
            score
        }
    }

    /// Hides a key outside the window or the sequence, whatever its score is.
    pub fn windowed(&self, score: f32, key: usize, #[comptime] config: Flash) -> f32 {
        select(key - self.first_key < self.seen, score, minus_infinity(config.target))
    }
}

/// This lane's rows.
#[cube]
pub fn lane_rows(tile: &Tile, #[comptime] config: Flash) -> Sequence<Row> {
    let mut rows = Sequence::<Row>::new();
    #[unroll]
    for index in 0..comptime![config.lane_rows()] {
        rows.push(Row::new(tile, lane_row(index, config), config));
    }
    rows
}

impl Flash {
    /// The loads of eight keys of the mask that each lane makes for a block, if the level reads it that way.
    fn mask_loads(&self) -> usize {
        let wide = self.has_matrices() && !self.pass.is_transposed() && self.block % 32 == 0;
        if wide && self.variant.mask.is_some() { self.lane_rows() * self.block / 32 } else { 0 }
    }
}

#[cube]
fn mask_is_wide(first_key: usize, #[comptime] config: Flash) -> bool {
    size(Size::MaskAligned) != 0 && first_key + config.block <= size(Size::MaskKeys)
}

/// Starts to read a block's mask, eight keys at a load, if it is aligned. [`adjust`] takes the result.
#[cube]
pub fn fetch_mask(rows: &Sequence<Row>, first_key: usize, #[comptime] config: Flash) -> Array<U4> {
    let loads = comptime![config.mask_loads()];
    let mut fetched = filled::<U4>(U4::new(0u32), comptime![loads.max(1)]);
    if comptime![loads > 0] {
        if mask_is_wide(first_key, config) {
            #[unroll]
            for load in 0..loads {
                let row = rows.index(comptime![load / (config.block / 32)]);
                let start = row.mask_start + first_key + unit() % 4 * 8;
                let offset = comptime![(load % (config.block / 32) * 32) as u64];
                if comptime![config.variant.mask == Some(MaskKind::Boolean)] {
                    let bytes =
                        ptx::load_8_bytes(ptx::global_address::<u8>(&operand::<u8>(Role::Mask), start) + offset);
                    fetched[load] = vector4::<u32>(bytes.extract(0usize), bytes.extract(1usize), 0u32, 0u32);
                } else if comptime![config.variant.dtype == Dtype::F16] {
                    let bias = operand::<f16>(Role::Bias);
                    fetched[load] = ptx::load_16_bytes(ptx::global_address::<f16>(&bias, start) + 2 * offset);
                } else {
                    fetched[load] =
                        ptx::load_16_bytes(ptx::global_address::<u16>(&operand::<u16>(Role::Bias), start) + 2 * offset);
                }
            }
        }
    }
    fetched
}

/// Applies what [`fetch_mask`] read. Four lanes trade their loads, so that each has its own columns.
#[cube]
fn apply_fetched(scores: &mut Array<f32>, fetched: &Array<U4>, #[comptime] config: Flash) {
    #[unroll]
    for load in 0..comptime![config.mask_loads()] {
        let (row, group) = comptime![(load / (config.block / 32), load % (config.block / 32))];
        let mut words = fetched[load];
        if comptime![!config.variant.has_bias()] {
            let (low, high) = (words.extract(0usize), words.extract(1usize));
            words = vector4::<u32>(low, low >> 16, high, high >> 16);
        }
        let own = transpose_in_fours(words);
        #[unroll]
        for element in 0..8usize {
            let index =
                comptime![row / 2 * config.block / 2 + (4 * group + element / 2) * 4 + row % 2 * 2 + element % 2];
            let word = own.extract(comptime![element / 2]);
            if comptime![!config.variant.has_bias()] {
                let shown = word & comptime![0xFFu32 << (element % 2 * 8)] != 0;
                scores[index] = select(shown, scores[index], minus_infinity(config.target));
            } else if comptime![config.variant.dtype == Dtype::F16] {
                scores[index] += unpack_halves(word).extract(comptime![element % 2]);
            } else {
                scores[index] += f32::reinterpret((word << comptime![16 - element as u32 % 2 * 16]) & 0xFFFF_0000u32);
            }
        }
    }
}

/// A bit for each of a lane's 32 columns from key `base`, two of every eight, that comes before key `end`.
#[cube]
fn columns_before(end: usize, base: usize) -> u32 {
    let keys = (max(end, base) - base) as u32;
    let count = keys / 8 * 2 + min(keys % 8, 2u32);
    select(count >= 32, 0xFFFF_FFFFu32, (1u32 << (count % 32)) - 1)
}

/// Turns a lane's dot products with the block at `first_key` into scores.
#[cube]
pub fn adjust(
    scores: &mut Array<f32>,
    rows: &Sequence<Row>,
    fetched: &Array<U4>,
    first_key: usize,
    #[comptime] config: Flash,
) {
    let base = first_key + lane_column();
    #[unroll]
    for index in 0..comptime![config.lane_scores()] {
        let (row, column) = comptime![place(index, config.block)];
        scores[index] = rows.index(row).scaled(scores[index], base, column, config);
    }
    if comptime![config.variant.mask.is_some()] {
        let mut applied = false;
        if comptime![config.mask_loads() > 0] {
            applied = mask_is_wide(first_key, config);
            if applied {
                apply_fetched(scores, fetched, config);
            }
        }
        if !applied {
            #[unroll]
            for index in 0..comptime![config.lane_scores()] {
                let (row, column) = comptime![place(index, config.block)];
                scores[index] = rows.index(row).masked(scores[index], base + column, config);
            }
        }
    }
    let mut on_an_edge = false;
    #[unroll]
    for index in 0..comptime![config.lane_rows()] {
        let row = rows.index(index);
        on_an_edge = on_an_edge || first_key < row.first_key || first_key + config.block > row.first_key + row.seen;
    }
    if on_an_edge {
        // A bit for each score takes fewer instructions than comparing each.
        let mut shown = Array::<u32>::new(comptime![config.lane_rows()]);
        #[unroll]
        for index in 0..comptime![config.lane_rows()] {
            let row = rows.index(index);
            shown[index] = columns_before(row.first_key + row.seen, base) & !columns_before(row.first_key, base);
        }
        #[unroll]
        for index in 0..comptime![config.lane_scores()] {
            let (row, column) = comptime![place(index, config.block)];
            let bit = comptime![1u32 << (column / 8 * 2 + column % 2)];
            scores[index] = select(shown[row] & bit != 0, scores[index], minus_infinity(config.target));
        }
    }
}
