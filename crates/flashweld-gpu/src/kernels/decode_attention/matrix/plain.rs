//! The two products on 16 rows of 16-bit keys or values. The order of dimensions within a product is free, so lanes load
//! whole vectors. Q and P are each split into two terms, whose arithmetic costs nothing beside the reads.

use cubecl::prelude::*;
use flashweld_core::attention::Dtype;

use super::{super::config::Attend, query_address};
use crate::kernels::{
    F4, U2, U4,
    collective::{filled, unit, unpack_pair, vector2, vector4},
    ptx,
};

/// The elements in a 16-byte vector.
const VECTOR_HALVES: usize = 8;

/// Two floats as a pair of 16-bit ones, and the pair of what those miss.
#[cube]
pub fn two_terms(low: f32, high: f32, #[comptime] dtype: Dtype) -> U2 {
    let main = ptx::pack_pair(low, high, dtype);
    let rounded = unpack_pair(main, dtype);
    vector2::<u32>(main, ptx::pack_pair(low - rounded.extract(0usize), high - rounded.extract(1usize), dtype))
}

/// The step of the first product, and the lane of four, that a quad of a query goes to.
#[cube]
pub fn query_place(quad: usize) -> (usize, usize) {
    (quad / 8 * 2 + quad % 2, quad / 2 % 4)
}

/// One vector of a row. Outside the rows in use, which may hold NaN, it is zeros.
#[cube]
fn load_vector(piece: u32, row: usize, rows: usize, vector: usize, #[comptime] dim: usize) -> U4 {
    let vectors = comptime![dim / VECTOR_HALVES];
    let mut halves = U4::new(0u32);
    if row < rows && (comptime![vectors % 8 == 0] || vector < vectors) {
        halves = ptx::load_shared_4(piece + 16 * (row * vectors + vector) as u32);
    }
    halves
}

/// For each tile of rows, the scores of keys `g` and `g + 8`.
#[cube]
pub fn score(piece: u32, rows: usize, queries: u32, #[comptime] dtype: Dtype, #[comptime] config: Attend) -> Array<F4> {
    let (g, t, tiles) = (unit() % 32 / 4, unit() % 4, comptime![config.tiles()]);
    let mut main = filled::<F4>(F4::new(0.0f32), tiles);
    let mut rest = filled::<F4>(F4::new(0.0f32), tiles);
    #[unroll]
    for round in 0..comptime![config.query_steps() / 2] {
        let upper = load_vector(piece, g, rows, t + comptime![4 * round], config.heads.dim);
        let lower = load_vector(piece, g + 8, rows, t + comptime![4 * round], config.heads.dim);
        #[unroll]
        for index in 0..comptime![2 * tiles] {
            let (half, tile) = comptime![(index / tiles, index % tiles)];
            let (even, odd) = comptime![(2 * half, 2 * half + 1)];
            let keys = vector4::<u32>(upper.extract(even), lower.extract(even), upper.extract(odd), lower.extract(odd));
            let terms = ptx::load_shared_4(query_address(queries, tile, comptime![2 * round + half], config));
            main[tile] =
                ptx::mma(keys, vector2::<u32>(terms.extract(0usize), terms.extract(1usize)), main[tile], dtype);
            rest[tile] =
                ptx::mma(keys, vector2::<u32>(terms.extract(2usize), terms.extract(3usize)), rest[tile], dtype);
        }
    }
    #[unroll]
    for tile in 0..tiles {
        main[tile] += rest[tile];
    }
    main
}

/// The fragments of one tile's outputs.
pub fn output_fragments(dim: usize) -> usize {
    4 * dim.div_ceil(8 * VECTOR_HALVES)
}

/// The first of the two dimensions that a lane has in a fragment.
#[cube]
pub fn output_dim(#[comptime] fragment: usize) -> usize {
    (unit() % 32 / 4 + comptime![fragment / 4 * 8]) * VECTOR_HALVES + comptime![fragment % 4 * 2]
}

/// `outputs = outputs * carried + Vᵀ × Pᵀ`, for each tile. A lane loads vectors `g`, `g + 8`, … of keys `2t`, `2t + 1`,
/// `2t + 8` and `2t + 9`. Each word of a vector makes a fragment, whose rows `g` and `g + 8` are that word's dimensions.
#[cube]
pub fn mix(
    outputs: &mut Array<F4>,
    piece: u32,
    rows: usize,
    probabilities: &Array<F4>,
    carried: &Array<F4>,
    #[comptime] dtype: Dtype,
    #[comptime] config: Attend,
) {
    let (tiles, fragments) = comptime![(config.tiles(), output_fragments(config.heads.dim))];
    let mut terms = Array::<U2>::new(comptime![2 * tiles]);
    #[unroll]
    for index in 0..comptime![2 * tiles] {
        let (own, term) = (probabilities[comptime![index / 2]], comptime![index % 2]);
        let upper = two_terms(own.extract(0usize), own.extract(1usize), dtype).extract(term);
        let lower = two_terms(own.extract(2usize), own.extract(3usize), dtype).extract(term);
        terms[index] = vector2::<u32>(ptx::transpose_8x8(upper), ptx::transpose_8x8(lower));
    }
    #[unroll]
    for round in 0..comptime![fragments / 4] {
        let mut vectors = Array::<U4>::new(4usize);
        #[unroll]
        for index in 0..4usize {
            let row = unit() % 4 * 2 + comptime![index % 2 + index / 2 * 8];
            vectors[index] = load_vector(piece, row, rows, unit() % 32 / 4 + comptime![8 * round], config.heads.dim);
        }
        #[unroll]
        for word in 0..4usize {
            let mut values = U4::new(0u32);
            #[unroll]
            for index in 0..4usize {
                let (first, second) = (vectors[comptime![index / 2 * 2]], vectors[comptime![index / 2 * 2 + 1]]);
                let selector = comptime![if index % 2 == 0 { 0x5410u32 } else { 0x7632u32 }];
                values.insert(index, ptx::permute_bytes(first.extract(word), second.extract(word), selector));
            }
            #[unroll]
            for tile in 0..tiles {
                // Tensor cores truncate as they add, so the long sum is kept outside them.
                let rest = ptx::mma(values, terms[comptime![2 * tile + 1]], F4::new(0.0f32), dtype);
                let at = comptime![tile * fragments + 4 * round + word];
                outputs[at] =
                    fma(outputs[at], carried[tile], ptx::mma(values, terms[comptime![2 * tile]], rest, dtype));
            }
        }
    }
}
