//! Attention's main loop on `mma.sync`. A team is a warp.
//!
//! Both products are transposed, so that the eight columns of a *tile* are rows of queries: `Sᵀ = K × Qᵀ` is a fragment for
//! each 16 keys, and `Oᵀ = Vᵀ × Pᵀ` one for each 16 dimensions. With `lane = 4 * g + t`, a lane holds the scores,
//! statistics and outputs of rows `2t` and `2t + 1` of each tile.

mod coded;
mod plain;
mod stream;

use cubecl::prelude::*;
use flashweld_core::kv::Side;

use self::stream::Stream;
use super::{
    config::{Attend, Pass, TILE_KEYS, TILE_ROWS},
    fetch_query,
    merge::{NO_SCORE, PROBABILITY_SCALE, statistics},
    prepare_query,
    work::{Block, Extent, Sight, Work, capped, team},
};
use crate::kernels::{
    F2, F4, U4,
    collective::{Reduce, across_lanes, filled, minus_infinity, unit, vector2, vector4},
    ptx,
    turbo::{page::SUBNORMAL_STEPS, rotation::own_quad},
};

impl Attend {
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// The matrix instructions that a tile's queries take, with the dimensions padded to 32.
    pub fn query_steps(&self) -> usize {
        2 * self.heads.dim.div_ceil(32)
    }
}

impl Pass {
    fn subtiles(&self) -> usize {
        self.block_keys() / TILE_KEYS
    }

    fn output_fragments(&self) -> usize {
        let part = self.part(Side::Values);
        if part.code.is_coded() { part.runs() } else { plain::output_fragments(part.dim) }
    }
}

/// Where a lane finds its queries for a step: the two words of the main term, then the two of the rest.
#[cube]
fn query_address(queries: u32, #[comptime] tile: usize, #[comptime] step: usize, #[comptime] config: Attend) -> u32 {
    queries + comptime![512 * (tile * config.query_steps() + step) as u32] + UNIT_POS_X % 32 * 16
}

#[cube]
fn stage_query(query: &Array<F4>, queries: u32, row: usize, #[comptime] pass: Pass) {
    let (config, code) = comptime![(pass.config, pass.part(Side::Keys).code)];
    #[unroll]
    for index in 0..comptime![config.spread().lane_quads()] {
        let quad = own_quad(index, comptime![config.spread()]);
        let (step, t) = if comptime![code.is_coded()] { coded::query_place(quad) } else { plain::query_place(quad) };
        let first =
            plain::two_terms(query[index].extract(0usize), query[index].extract(1usize), comptime![code.dtype()]);
        let second =
            plain::two_terms(query[index].extract(2usize), query[index].extract(3usize), comptime![code.dtype()]);
        if step < comptime![config.query_steps()] {
            let at = (row / TILE_ROWS * comptime![config.query_steps()] + step) * 32 + row % TILE_ROWS * 4 + t;
            let terms = vector4::<u32>(
                first.extract(0usize),
                second.extract(0usize),
                first.extract(1usize),
                second.extract(1usize),
            );
            ptx::store_shared::<U4>(queries + 16 * at as u32, terms, "v4.u32");
        }
    }
}

/// Leaves each team's records in `teams`, and returns the active splits.
#[cube]
pub fn attend(
    work: &Work,
    teams: &[F4],
    queries: &[F4],
    barriers: &[F4],
    split: usize,
    #[comptime] pass: Pass,
) -> usize {
    let (config, tiles) = comptime![(pass.config, pass.config.tiles())];
    let (teams, queries) = (ptx::shared_address::<F4>(teams), ptx::shared_address::<F4>(queries));
    let mut stream = Stream::new(teams, ptx::shared_address::<F4>(barriers), split, pass);
    if comptime![config.target.has_hopper_pipeline()] {
        stream::prefetch(work.index, split, pass);
    }
    ptx::await_previous(config.target);

    // The positions, the pages and the queries are all asked for before any is waited for.
    let extent = work.extent();
    stream.find_pages(work, &extent);
    let mut sights = Sequence::<Sight>::new();
    #[unroll]
    for index in 0..comptime![2 * tiles] {
        sights.push(work.sight(lane_row(index)));
    }
    let mut loaded = Sequence::<Array<F4>>::new();
    #[unroll]
    for round in 0..comptime![tiles * TILE_ROWS / config.teams] {
        loaded.push(fetch_query(work, comptime![round * config.teams] + team(), config));
    }
    stream.start(work, &extent);
    let active = extent.active_splits(config);
    if split >= active {
        terminate!();
    }
    #[unroll]
    for round in 0..comptime![tiles * TILE_ROWS / config.teams] {
        let query = prepare_query(loaded.index(round), pass);
        stage_query(&query, queries, comptime![round * config.teams] + team(), pass);
    }
    sync_cube();

    let starts = coded::score_starts(queries, pass);
    let mut state = State {
        outputs: filled::<F4>(F4::new(0.0f32), comptime![tiles * pass.output_fragments()]),
        maximums: filled::<f32>(NO_SCORE, comptime![2 * tiles]),
        sums: filled::<f32>(0.0f32, comptime![2 * tiles]),
        unit: filled::<f32>(comptime![1.0 / SUBNORMAL_STEPS], 1usize),
    };
    let mut lost = extent.lost;
    while stream.block(&extent, 0usize).keys > 0 {
        let block = stream.block(&extent, 0usize);
        lost = lost || work.misses(&block, stream.page(), pass);
        let mut scores = score(&mut stream, work, &extent, &block, &starts, queries, pass);
        let mut carried = state.soften(&mut scores, &sights, &block, pass);
        state.mix(&mut stream, work, &extent, &block, &scores, &mut carried, pass);
        stream.next_block(work, &extent);
    }
    state.leave(teams + (16 * team() * comptime![config.team_quads()]) as u32, lost, pass);
    active
}

/// The row that is a lane's `index`-th.
#[cube]
fn lane_row(#[comptime] index: usize) -> usize {
    comptime![index / 2 * TILE_ROWS + index % 2] + unit() % 4 * 2
}

/// A block's scores, by 16 keys and tile.
#[cube]
fn score(
    stream: &mut Stream,
    work: &Work,
    extent: &Extent,
    block: &Block,
    starts: &Array<F4>,
    queries: u32,
    #[comptime] pass: Pass,
) -> Array<F4> {
    let (tiles, code) = comptime![(pass.config.tiles(), pass.part(Side::Keys).code)];
    let mut scores = Array::<F4>::new(comptime![pass.subtiles() * tiles]);
    #[unroll]
    for at in 0..comptime![pass.subtiles() * tiles] {
        scores[at] = starts[comptime![at % tiles]];
    }
    let mut means = filled::<F4>(F4::new(0.0f32), tiles);
    let mut scales = U4::new(0u32);
    #[unroll]
    for piece in 0..comptime![pass.pieces(Side::Keys)] {
        let address = stream.arrive();
        if comptime![code.is_coded()] {
            if comptime![piece == 0] {
                scales = coded::load_scales(address);
            }
            coded::score(&mut scores, &mut means, address, queries, piece, pass);
        } else {
            let own = plain::score(address, piece_rows(block, pass), queries, comptime![code.dtype()], pass.config);
            #[unroll]
            for tile in 0..tiles {
                scores[comptime![piece * tiles + tile]] = own[tile];
            }
        }
        stream.release(work, extent, Side::Keys, piece);
    }
    if comptime![code.is_coded()] {
        coded::finish_scores(&mut scores, &means, scales, pass);
    }
    scores
}

/// The rows that a piece of 16-bit keys or values has.
#[cube]
fn piece_rows(block: &Block, #[comptime] pass: Pass) -> usize {
    if comptime![pass.coded] { TILE_KEYS.runtime() } else { block.keys }
}

/// A warp's online softmax.
#[derive(CubeType)]
struct State {
    /// By tile and fragment.
    outputs: Array<F4>,
    /// By the lane's row.
    maximums: Array<f32>,
    sums: Array<f32>,
    /// The scale that the outputs of coded values count in.
    unit: Array<f32>,
}

#[cube]
fn exp(x: f32) -> f32 {
    ptx::fast_exp2(x * comptime![std::f32::consts::LOG2_E])
}

#[cube]
impl State {
    /// Turns scores into probabilities, and returns each tile's factor for the earlier outputs.
    fn soften(
        &mut self,
        scores: &mut Array<F4>,
        sights: &Sequence<Sight>,
        block: &Block,
        #[comptime] pass: Pass,
    ) -> Array<F4> {
        let (tiles, keys) = comptime![(pass.config.tiles(), 2 * pass.subtiles())];
        let mut carried = Array::<F4>::new(tiles);
        #[unroll]
        for tile in 0..tiles {
            let mut own = Array::<f32>::new(comptime![2 * keys]);
            let mut factors = F4::new(0.0f32);
            #[unroll]
            for column in 0..2usize {
                let row = comptime![2 * tile + column];
                #[unroll]
                for key in 0..keys {
                    let score = scores[comptime![key / 2 * tiles + tile]].extract(comptime![key % 2 * 2 + column]);
                    own[comptime![2 * key + column]] = capped(score, pass.config);
                }
                let (start, count) = sights.index(row).range(block, pass);
                // Only the ends of a range are masked, and pages have many scores.
                if comptime![!pass.coded] || block.key < start || block.key + block.keys > start + count {
                    #[unroll]
                    for key in 0..keys {
                        let (at, seen) = (
                            comptime![2 * key + column],
                            block.key + unit() % 32 / 4 + comptime![8 * key] - start < count,
                        );
                        own[at] = select(seen, own[at], minus_infinity(pass.config.target));
                    }
                }
                let mut largest = self.maximums[row];
                #[unroll]
                for key in 0..keys {
                    largest = max(largest, own[comptime![2 * key + column]]);
                }
                let maximum = across_lanes::<f32>(largest, 4usize, 32usize, Reduce::Max);
                let factor = exp(self.maximums[row] - maximum);
                self.maximums[row] = maximum;
                self.sums[row] *= factor;
                #[unroll]
                for key in 0..keys {
                    let at = comptime![2 * key + column];
                    own[at] = exp(own[at] - maximum) * PROBABILITY_SCALE;
                    self.sums[row] += own[at];
                }
                factors.insert(column, factor);
                factors.insert(comptime![column + 2], factor);
            }
            carried[tile] = factors;
            #[unroll]
            for subtile in 0..comptime![pass.subtiles()] {
                let at = comptime![4 * subtile];
                scores[comptime![subtile * tiles + tile]] =
                    vector4::<f32>(own[at], own[comptime![at + 1]], own[comptime![at + 2]], own[comptime![at + 3]]);
            }
        }
        carried
    }

    #[allow(clippy::too_many_arguments)]
    fn mix(
        &mut self,
        stream: &mut Stream,
        work: &Work,
        extent: &Extent,
        block: &Block,
        probabilities: &Array<F4>,
        carried: &mut Array<F4>,
        #[comptime] pass: Pass,
    ) {
        let (tiles, code) = comptime![(pass.config.tiles(), pass.part(Side::Values).code)];
        if comptime![code.is_coded()] {
            let scales = coded::load_scales(stream.arrive());
            let unit = max(self.unit[0], coded::largest_scale(scales));
            let weights = coded::Weights::new(probabilities, scales, 1.0 / unit, pass);
            // Exactly 1 if the unit stays, which a fast division would not promise.
            let change = select(unit == self.unit[0], 1.0f32, self.unit[0] / unit);
            self.unit[0] = unit;
            #[unroll]
            for tile in 0..tiles {
                carried[tile] *= F4::new(change);
            }
            #[unroll]
            for piece in 0..comptime![pass.pieces(Side::Values)] {
                let address = if comptime![piece == 0] { stream.address() } else { stream.arrive() };
                weights.mix(&mut self.outputs, address, &*carried, piece, pass);
                stream.release(work, extent, Side::Values, piece);
            }
        } else {
            #[unroll]
            for piece in 0..comptime![pass.pieces(Side::Values)] {
                let mut own = Array::<F4>::new(tiles);
                #[unroll]
                for tile in 0..tiles {
                    own[tile] = probabilities[comptime![piece * tiles + tile]];
                    if comptime![piece > 0] {
                        carried[tile] = F4::new(1.0f32);
                    }
                }
                let rows = piece_rows(block, pass);
                plain::mix(
                    &mut self.outputs,
                    stream.arrive(),
                    rows,
                    &own,
                    &*carried,
                    comptime![code.dtype()],
                    pass.config,
                );
                stream.release(work, extent, Side::Values, piece);
            }
        }
    }

    /// Writes the warp's records, over its pipe.
    fn leave(&self, records: u32, lost: bool, #[comptime] pass: Pass) {
        let (config, part, fragments) = comptime![(pass.config, pass.part(Side::Values), pass.output_fragments())];
        let mut factor = 1.0f32;
        if comptime![part.code.is_coded()] {
            factor = self.unit[0] * comptime![part.book().unit * SUBNORMAL_STEPS];
        }
        #[unroll]
        for index in 0..comptime![2 * config.tiles()] {
            let sum = across_lanes::<f32>(self.sums[index], 4usize, 32usize, Reduce::Sum);
            if lane_row(index) < config.rows {
                let record = records + (16 * lane_row(index) * comptime![config.record()]) as u32;
                #[unroll]
                for fragment in 0..fragments {
                    let dim = if comptime![part.code.is_coded()] {
                        coded::output_dim(fragment)
                    } else {
                        plain::output_dim(fragment)
                    };
                    let own = self.outputs[comptime![index / 2 * fragments + fragment]] * F4::new(factor);
                    if dim < part.dim {
                        let pair =
                            vector2::<f32>(own.extract(comptime![index % 2]), own.extract(comptime![index % 2 + 2]));
                        ptx::store_shared::<F2>(record + 4 * dim as u32, pair, "v2.f32");
                    }
                }
                if unit() % 32 < 4 {
                    let last = statistics(self.maximums[index], sum, lost);
                    ptx::store_shared::<F4>(record + comptime![4 * part.dim as u32], last, "v4.f32");
                }
            }
        }
    }
}
