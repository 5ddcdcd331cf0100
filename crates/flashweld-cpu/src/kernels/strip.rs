//! A strip of four tiles times many tokens.
//!
//! One chunk of the strip at a time is unpacked into a *panel*, which stays in the first-level cache while all the
//! tokens pass over it, three at a time. Their sums run in the same order as in [`super::tile`], and give its bits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};
use flashweld_core::{
    MatrixShape,
    layout::{CHUNK_GROUPS, TILE_ROWS},
};

use super::{
    activations::Block,
    chunk::{Chunk, GroupScales, with_type},
    tile::{Activations, Rows},
};
use crate::{
    memory::LINE,
    simd::{Simd, Words, prefetch},
};

pub(super) const STRIP_TILES: usize = 4;
pub(super) const STRIP_ROWS: usize = STRIP_TILES * TILE_ROWS;
/// The tokens whose sums are in registers together.
pub(super) const STRIP_TOKENS: usize = 3;
/// The most tokens that share a panel. Unpacking it takes about as long as three of them.
pub(super) const SPAN_TOKENS: usize = 192;

/// A value for each row of a strip.
pub(super) type StripRows = [Rows; STRIP_TILES];
/// Takes the products of some consecutive tokens.
pub(super) type Sink<'a> = dyn Fn(Range<usize>, &[StripRows]) + 'a;

/// A thread's part of the workspace.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Scratch {
    panel: Panel,
    sums: [[StripRows; STRIP_TOKENS]; SPAN_TOKENS / STRIP_TOKENS],
}

type ByGroupAndTile<T> = [[T; STRIP_TILES]; CHUNK_GROUPS];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Panel {
    /// The quads of codes of each half, or the columns of floats.
    weights: ByGroupAndTile<[[Words; 4]; 2]>,
    factors: [ByGroupAndTile<Rows>; 2],
    minimums: [ByGroupAndTile<Rows>; 2],
}

/// Multiplies up to four consecutive `tiles` of `matrix` by the first `tokens` of `input`, at most [`SPAN_TOKENS`].
pub(super) fn multiply<S: Simd>(
    simd: S,
    matrix: &MatrixShape,
    tiles: &[u8],
    input: &Activations<'_>,
    tokens: usize,
    scratch: &mut Scratch,
    sink: &Sink<'_>,
) {
    let (layout, Scratch { panel, sums }) = (matrix.layout(), scratch);
    let (groups, tile_bytes) = (layout.groups(matrix.columns), layout.tile_bytes(matrix.columns));
    let chunk_bytes = layout.chunk_bytes(CHUNK_GROUPS);
    let (unpack, passes): (Unpack<S>, [Pass<S>; STRIP_TOKENS]) = with_type!(matrix.weight_type, TYPE => {
        (unpack::<S, TYPE>, [pass::<S, TYPE, 1>, pass::<S, TYPE, 2>, pass::<S, TYPE, 3>])
    });
    let lines = chunk_bytes.div_ceil(LINE) + 1;
    let pace = lines.div_ceil(CHUNK_GROUPS * (1 + tokens.div_ceil(STRIP_TOKENS)));
    for first in (0..groups).step_by(CHUNK_GROUPS) {
        let is_last = first + CHUNK_GROUPS >= groups;
        let next = if is_last { tiles.len() } else { (first / CHUNK_GROUPS + 1) * chunk_bytes };
        let ahead = Ahead { address: tiles.as_ptr().wrapping_add(next), lines, pace };
        let mut step = Step { first, groups, tile_bytes, ahead, input: *input, sink: is_last.then_some(sink) };
        unpack(simd, tiles, &mut step, panel);
        let (whole, rest) = sums.as_flattened_mut()[..tokens].split_at_mut(tokens - tokens % STRIP_TOKENS);
        passes[STRIP_TOKENS - 1](simd, panel, &mut step, 0, whole);
        if !rest.is_empty() {
            passes[rest.len() - 1](simd, panel, &mut step, whole.len(), rest);
        }
    }
}

type Unpack<S> = fn(S, &[u8], &mut Step<'_>, &mut Panel);
type Pass<S> = fn(S, &Panel, &mut Step<'_>, usize, &mut [StripRows]);

/// The work on the chunk that starts at group `first` of `groups`.
#[derive(Clone, Copy)]
struct Step<'a> {
    first: usize,
    groups: usize,
    tile_bytes: usize,
    ahead: Ahead,
    input: Activations<'a>,
    /// Only the last chunk has one.
    sink: Option<&'a Sink<'a>>,
}

/// What is still to be fetched of the next chunk of each tile. Spread over a step, it never stalls the products.
#[derive(Clone, Copy)]
struct Ahead {
    address: *const u8,
    lines: usize,
    /// The lines of each tile to fetch with each group.
    pace: usize,
}

impl Ahead {
    #[inline(always)]
    fn advance(&mut self, tile_bytes: usize) {
        let mut left = self.pace;
        while self.lines > 0 && left > 0 {
            for tile in 0..STRIP_TILES {
                prefetch(self.address.wrapping_add(tile * tile_bytes));
            }
            (self.address, self.lines) = (self.address.wrapping_add(LINE), self.lines - 1);
            left -= 1;
        }
    }
}

/// Where a strip has fewer than four tiles the panel keeps what it held, and nobody reads those products.
fn unpack<S: Simd, const TYPE: usize>(simd: S, tiles: &[u8], step: &mut Step<'_>, panel: &mut Panel) {
    simd.vectorize(
        #[inline(always)]
        || {
            let layout = Chunk::<S, TYPE>::LAYOUT;
            let mut ahead = step.ahead;
            for (tile, bytes) in (0..STRIP_TILES).zip(tiles.chunks(step.tile_bytes)) {
                let chunk = Chunk::<S, TYPE>::new(simd, bytes, step.first, step.groups);
                let chunk_scales = chunk.chunk_scales();
                for group in 0..chunk.groups.min(CHUNK_GROUPS) {
                    if group % STRIP_TILES == 0 {
                        ahead.advance(step.tile_bytes);
                    }
                    let weights = &mut panel.weights[group][tile];
                    if !layout.is_quantized() {
                        let per_word = layout.group_columns() / layout.code_planes();
                        for column in 0..layout.group_columns() {
                            let floats = chunk.floats(column / per_word, group)[column % per_word];
                            weights[column / 4][column % 4] = cast(floats);
                        }
                        continue;
                    }
                    *weights = cast([chunk.codes(group, 0), chunk.codes(group, 1)]);
                    let GroupScales { factors, minimums } = chunk.group_scales(chunk_scales, group);
                    for half in 0..=usize::from(Chunk::<S, TYPE>::HALF_FACTORS) {
                        panel.factors[half][group][tile] = simd.lanes(factors[half]);
                    }
                    for part in 0..Chunk::<S, TYPE>::MINIMUMS {
                        panel.minimums[part][group][tile] = simd.lanes(minimums[part]);
                    }
                }
            }
            step.ahead = ahead;
        },
    );
}

/// Adds the products of the panel and the tokens from `first` on to their sums, `TOKENS` at a time.
fn pass<S: Simd, const TYPE: usize, const TOKENS: usize>(
    simd: S,
    panel: &Panel,
    shared: &mut Step<'_>,
    first: usize,
    sums: &mut [StripRows],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut step = *shared;
            for (index, sums) in sums.as_chunks_mut::<TOKENS>().0.iter_mut().enumerate() {
                let token = first + index * TOKENS;
                // Each token and tile takes two vectors: the sums of the group, and those of the chunk.
                if const { S::REGISTERS > 2 * STRIP_TILES * STRIP_TOKENS } {
                    Patch::<S, TYPE, STRIP_TILES, TOKENS> { simd, panel, first_tile: 0 }.add_to(&mut step, token, sums);
                } else {
                    for first_tile in 0..STRIP_TILES {
                        Patch::<S, TYPE, 1, TOKENS> { simd, panel, first_tile }.add_to(&mut step, token, sums);
                    }
                }
                if let Some(sink) = step.sink {
                    sink(token..token + TOKENS, sums);
                }
            }
            shared.ahead = step.ahead;
        },
    );
}

/// The `TILES` tiles of a panel and the `TOKENS` tokens whose sums are in registers.
struct Patch<'a, S, const TYPE: usize, const TILES: usize, const TOKENS: usize> {
    simd: S,
    panel: &'a Panel,
    first_tile: usize,
}

impl<S: Simd, const TYPE: usize, const TILES: usize, const TOKENS: usize> Patch<'_, S, TYPE, TILES, TOKENS> {
    #[inline(always)]
    fn add_to(&self, step: &mut Step<'_>, first_token: usize, totals: &mut [StripRows; TOKENS]) {
        let (simd, layout, input) = (self.simd, Chunk::<S, TYPE>::LAYOUT, step.input);
        let (groups, columns) = ((step.groups - step.first).clamp(1, CHUNK_GROUPS), layout.group_columns());
        let (mut blocks, mut values) = ([&[][..]; TOKENS], [&[][..]; TOKENS]);
        for token in 0..TOKENS {
            if layout.is_quantized() {
                blocks[token] = input.blocks(first_token + token, step.first, groups);
            } else {
                values[token] = input.floats(first_token + token, step.first * columns, groups * columns);
            }
        }
        let (mut sums, mut ahead) = ([[simd.splat(0.0); TILES]; TOKENS], step.ahead);
        for group in 0..groups {
            ahead.advance(step.tile_bytes);
            // The next tokens lie too far from these for the processor to foresee them.
            for token in 0..TOKENS {
                if layout.is_quantized() {
                    prefetch(
                        blocks[token]
                            .as_ptr()
                            .wrapping_add(STRIP_TOKENS * input.block_stride)
                            .wrapping_byte_add(group * LINE),
                    );
                } else {
                    prefetch(values[token].as_ptr().wrapping_add(STRIP_TOKENS * input.float_stride + group * columns));
                }
            }
            if const { Chunk::<S, TYPE>::LAYOUT.is_quantized() } {
                self.add_blocks(group, &blocks, &mut sums);
            } else {
                self.add_floats(group, &values, &mut sums);
            }
        }
        step.ahead = ahead;
        for token in 0..TOKENS {
            for tile in 0..TILES {
                let (total, sum) = (&mut totals[token][self.first_tile + tile], sums[token][tile]);
                let before = if step.first == 0 { simd.splat(0.0) } else { simd.load(total) };
                *total = simd.lanes(simd.add(before, sum));
            }
        }
    }

    #[inline(always)]
    fn add_floats(&self, group: usize, values: &[&[f32]; TOKENS], sums: &mut [[S::Floats; TILES]; TOKENS]) {
        let (simd, columns) = (self.simd, Chunk::<S, TYPE>::LAYOUT.group_columns());
        let mut terms = [[simd.splat(0.0); TILES]; TOKENS];
        for column in 0..columns {
            for tile in 0..TILES {
                let weights = cast(self.panel.weights[group][self.first_tile + tile][column / 4][column % 4]);
                for token in 0..TOKENS {
                    let value = simd.splat(values[token][group * columns..][..columns][column]);
                    terms[token][tile] = simd.mul_add(weights, value, terms[token][tile]);
                }
            }
        }
        for token in 0..TOKENS {
            for tile in 0..TILES {
                sums[token][tile] = simd.add(sums[token][tile], terms[token][tile]);
            }
        }
    }

    #[inline(always)]
    fn add_blocks(&self, group: usize, blocks: &[&[Block]; TOKENS], sums: &mut [[S::Floats; TILES]; TOKENS]) {
        let (simd, panel) = (self.simd, self.panel);
        let first = self.dots(group, 0, blocks, [[simd.splat_int(0); TILES]; TOKENS]);
        let dots = [first, self.dots(group, 1, blocks, first)];
        for tile in 0..TILES {
            let mut scales = GroupScales { factors: [simd.splat(0.0); 2], minimums: [simd.splat(0.0); 2] };
            for half in 0..2 {
                let stored = half * usize::from(Chunk::<S, TYPE>::HALF_FACTORS);
                scales.factors[half] = simd.load(&panel.factors[stored][group][self.first_tile + tile]);
                scales.minimums[half] = simd.load(&panel.minimums[half][group][self.first_tile + tile]);
            }
            for token in 0..TOKENS {
                let (dots, sums) = ([dots[0][token][tile], dots[1][token][tile]], &mut sums[token][tile]);
                *sums = Chunk::<S, TYPE>::add_scaled(simd, &blocks[token][group], dots, &scales, *sums);
            }
        }
    }

    /// The dot products of a half of a group, given those of the first half.
    #[inline(always)]
    fn dots(
        &self,
        group: usize,
        half: usize,
        blocks: &[&[Block]; TOKENS],
        dots: [[S::Ints; TILES]; TOKENS],
    ) -> [[S::Ints; TILES]; TOKENS] {
        let weights = &self.panel.weights[group][self.first_tile..][..TILES];
        let mut codes = [&weights[0][half]; TILES];
        for tile in 0..TILES {
            codes[tile] = &weights[tile][half];
        }
        Chunk::<S, TYPE>::half_dots(self.simd, codes, blocks, [group, half], dots)
    }
}
