//! Attention's main loop for any GPU. A team of 32 units takes 16 keys at a step, in the order of a [coded page](page).
//!
//! With `lane = 4 * g + t`, a lane multiplies a quarter of the dimensions of keys `g` and `g + 8`, and shuffles among four
//! lanes complete their scores. Those pass through shared memory. Then it has an eighth of the dimensions of the values of
//! keys `2t`, `2t + 1`, `2t + 8` and `2t + 9`, whose sums meet at the end.

use cubecl::prelude::*;
use flashweld_core::{kv::Side, op::PAGE_TOKENS};

use super::{
    config::{Attend, Pass, TILE_KEYS},
    fetch_query,
    merge::{NO_SCORE, PROBABILITY_SCALE, statistics},
    prepare_query,
    work::{Block, Sight, Work, block_index, capped, pool, team},
};
use crate::kernels::{
    F2, F4, U4,
    activations::dot4,
    collective::{Reduce, across_lanes, filled, unit, unpack_halves, unpack_pair, vector2, vector4},
    operands::{operand, read},
    ptx,
    turbo::{
        page::{self, Levels, Part, mean_word, unpack_quad},
        rotation::{has_quad, own_quad},
    },
};

/// The keys whose values a lane has.
const LANE_VALUES: usize = 4;

/// The quads of a key, and the pairs of a value, that a lane has. A 16-bit row is dealt in vectors of eight.
fn lane_pieces(part: Part) -> usize {
    let each = if part.side == Side::Keys { 2 } else { 4 };
    if part.code.is_coded() { part.runs() } else { part.dim.div_ceil(16 * each) * each }
}

/// The quad of a key, or the pair of a value, that is a lane's `index`-th. It may be past the row.
#[cube]
fn own_piece(#[comptime] index: usize, #[comptime] part: Part) -> usize {
    let (lanes, each) = comptime![if part.side == Side::Keys { (4usize, 2usize) } else { (8, 4) }];
    let lane = if comptime![part.side == Side::Keys] { unit() % 4 } else { unit() % 32 / 4 };
    if comptime![part.code.is_coded()] {
        comptime![index * lanes] + lane
    } else {
        (comptime![index / each * lanes] + lane) * each + comptime![index % each]
    }
}

/// Which of a step's keys is the `index`-th whose key, or value, a lane has.
#[cube]
fn own_key(#[comptime] index: usize, #[comptime] side: Side) -> usize {
    if comptime![side == Side::Keys] {
        unit() % 32 / 4 + comptime![8 * index]
    } else {
        unit() % 4 * 2 + comptime![index / 2 * 8 + index % 2]
    }
}

/// A lane's part of one side of a step, as it was loaded.
#[derive(CubeType)]
struct Fetched {
    /// Of 16-bit rows, by key and vector.
    vectors: Array<U4>,
    /// Of coded rows, by run and half; and the words of their scales.
    codes: Array<u32>,
    scales: Array<u32>,
    #[cube(comptime)]
    part: Part,
}

#[cube]
impl Fetched {
    /// Starts the loads of the keys from the block's `first`. Past its end 16-bit rows are zeros, and coded ones anything.
    fn new(
        work: &Work,
        block: &Block,
        page: usize,
        first: usize,
        #[comptime] side: Side,
        #[comptime] pass: Pass,
    ) -> Fetched {
        let (part, keys) = comptime![(pass.part(side), if side == Side::Keys { 2usize } else { LANE_VALUES })];
        let (coded, count) = comptime![(part.code.is_coded(), lane_pieces(part) / keys)];
        let mut vectors = filled::<U4>(U4::new(0u32), comptime![if coded { 1 } else { keys * count }]);
        let mut codes = Array::<u32>::new(comptime![if coded { 2 * part.runs() } else { 1 }]);
        let mut scales = filled::<u32>(0u32, 2usize);
        let start = work.part_start(page, side, pass);
        if coded {
            let words = operand::<u32>(comptime![pool(side, true)]);
            #[unroll]
            for index in 0..comptime![2 * part.runs()] {
                codes[index] =
                    page::load_half(&words, start, comptime![index / 2], first / TILE_KEYS, comptime![index % 2], part);
            }
            #[unroll]
            for index in 0..comptime![keys / 2] {
                scales[index] = words[start + own_key(index, side) * 4 + first / TILE_KEYS];
            }
        } else {
            #[unroll]
            for index in 0..comptime![keys * count] {
                let key = first + own_key(comptime![index / count], side);
                let vector = own_piece(comptime![index % count * keys], part) / keys;
                let within = (block.key + key) % PAGE_TOKENS * comptime![part.dim / 8] + vector;
                if key < block.keys && (comptime![part.dim % (16 * keys) == 0] || vector < comptime![part.dim / 8]) {
                    if comptime![pass.config.format.is_coded() && !pass.coded] && block.is_first {
                        let coded_start = work.part_start(page, side, comptime![pass.config.pass(true)]);
                        vectors[index] =
                            read::<U4>(comptime![pool(side, pass.config.format.is_coded())], coded_start / 4 + within);
                    } else {
                        vectors[index] = read::<U4>(comptime![pool(side, pass.coded)], start / 4 + within);
                    }
                }
            }
        }
        Fetched { vectors, codes, scales, part }
    }

    /// The lane's `index`-th quad of its `key`-th key, without its [`Fetched::scale`].
    fn key_quad(&self, levels: &Levels, #[comptime] key: usize, #[comptime] index: usize) -> F4 {
        let part = comptime![self.part];
        let mut quad = F4::new(0.0f32);
        if comptime![part.code.is_coded()] {
            #[unroll]
            for dim in 0..4usize {
                quad.insert(dim, levels.of(self.codes[comptime![2 * index + dim / 2]], comptime![key + dim % 2 * 2]));
            }
        } else {
            let vector = self.vectors[comptime![key * lane_pieces(part) / 2 + index / 2]];
            let at = comptime![index % 2 * 2];
            quad = unpack_quad(vector.extract(at), vector.extract(comptime![at + 1]), comptime![part.code.dtype()]);
        }
        quad
    }

    /// The same for a pair of a value.
    fn value_pair(&self, levels: &Levels, #[comptime] key: usize, #[comptime] index: usize) -> F2 {
        let part = comptime![self.part];
        if comptime![part.code.is_coded()] {
            let (half, byte) = (self.codes[comptime![2 * index + key / 2]], comptime![key % 2 * 2]);
            vector2::<f32>(levels.of(half, byte), levels.of(half, comptime![byte + 1]))
        } else {
            let vector = self.vectors[comptime![key * lane_pieces(part) / LANE_VALUES + index / 4]];
            unpack_pair(vector.extract(comptime![index % 4]), comptime![part.code.dtype()])
        }
    }

    fn scale(&self, #[comptime] key: usize) -> f32 {
        let part = comptime![self.part];
        let (word, half) = comptime![if part.side == Side::Keys { (0, key) } else { (key % 2, key / 2) }];
        if comptime![part.code.is_coded()] {
            unpack_halves(self.scales[word]).extract(half) * comptime![part.book().unit]
        } else {
            1.0f32.runtime()
        }
    }
}

/// A row's quad that meets the lane's `index`-th of a key. Past the row that one is zeros.
#[cube]
fn query_quad(queries: &[F4], #[comptime] row: usize, #[comptime] index: usize, #[comptime] part: Part) -> F4 {
    let quad = own_piece(index, part);
    queries[comptime![row * part.dim / 4]
        + if comptime![4 * lane_pieces(part) * 4 > part.dim] { min(quad, comptime![part.dim / 4 - 1]) } else { quad }]
}

/// The lane's share of each row's product with the mean of a page's keys.
#[cube]
fn mean_products(work: &Work, page: usize, queries: &[F4], #[comptime] pass: Pass) -> Array<f32> {
    let part = comptime![pass.part(Side::Keys)];
    let mut products = filled::<f32>(0.0f32, pass.config.rows);
    #[unroll]
    for index in 0..comptime![if part.code.is_coded() { part.runs() } else { 0 }] {
        let at = work.part_start(page, Side::Keys, pass) + mean_word(own_piece(index, part), part);
        let words = operand::<u32>(comptime![pool(Side::Keys, true)]);
        let (low, high) = (unpack_halves(words[at]), unpack_halves(words[at + 1]));
        let mean = vector4::<f32>(low.extract(0usize), low.extract(1usize), high.extract(0usize), high.extract(1usize));
        #[unroll]
        for row in 0..pass.config.rows {
            products[row] = dot4(query_quad(queries, row, index, part), mean, products[row]);
        }
    }
    products
}

#[cube]
fn sync_team(#[comptime] config: Attend) {
    if comptime![config.target.plane < 32] { sync_cube() } else { sync_plane() }
}

/// Leaves the scores of a step's keys in `scores`, by team, row and key.
#[cube]
fn leave_scores(
    scores: &mut [f32],
    keys: &Fetched,
    levels: &Levels,
    queries: &[F4],
    means: &Array<f32>,
    #[comptime] config: Attend,
) {
    let (rows, part) = comptime![(config.rows, keys.part)];
    let mut sums = filled::<f32>(0.0f32, comptime![2 * rows]);
    #[unroll]
    for index in 0..comptime![lane_pieces(part)] {
        let (upper, lower) = (keys.key_quad(levels, 0usize, index), keys.key_quad(levels, 1usize, index));
        #[unroll]
        for row in 0..rows {
            let query = query_quad(queries, row, index, part);
            sums[comptime![2 * row]] = dot4(query, upper, sums[comptime![2 * row]]);
            sums[comptime![2 * row + 1]] = dot4(query, lower, sums[comptime![2 * row + 1]]);
        }
    }
    sync_team(config);
    // Even lanes complete the upper key's score, and odd lanes the lower one's.
    let odd = unit() % 2 == 1;
    #[unroll]
    for row in 0..rows {
        let upper = fma(sums[comptime![2 * row]], keys.scale(0usize), means[row]);
        let lower = fma(sums[comptime![2 * row + 1]], keys.scale(1usize), means[row]);
        let half = select(odd, lower, upper) + plane_shuffle_xor(select(odd, upper, lower), 1u32);
        let score = capped(across_lanes::<f32>(half, 2usize, 4usize, Reduce::Sum), config);
        if unit() % 4 < 2 {
            scores[(team() * rows + row) * TILE_KEYS + own_key(0usize, Side::Keys) + unit() % 2 * 8] = score;
        }
    }
    sync_team(config);
}

/// A lane's online softmax. Four adjacent lanes have the same maximums.
#[derive(CubeType)]
struct Running {
    /// By row and pair.
    outputs: Array<F2>,
    maximums: Array<f32>,
    sums: Array<f32>,
    #[cube(comptime)]
    pass: Pass,
}

#[cube]
impl Running {
    fn add(
        &mut self,
        scores: &[f32],
        sights: &Sequence<Sight>,
        block: &Block,
        first: usize,
        values: &Fetched,
        levels: &Levels,
    ) {
        let (pass, rows, pairs) = comptime![(self.pass, self.pass.config.rows, lane_pieces(values.part))];
        let mut weights = Array::<f32>::new(comptime![rows * LANE_VALUES]);
        #[unroll]
        for row in 0..rows {
            let (start, count) = sights.index(row).range(block, pass);
            let mut own = Array::<f32>::new(LANE_VALUES);
            let mut seen = Array::<bool>::new(LANE_VALUES);
            let mut largest = self.maximums[row];
            #[unroll]
            for index in 0..LANE_VALUES {
                let key = own_key(index, Side::Values);
                own[index] = scores[(team() * rows + row) * TILE_KEYS + key];
                seen[index] = first + key < block.keys && block.key + first + key - start < count;
                largest = max(largest, select(seen[index], own[index], NO_SCORE));
            }
            let maximum = across_lanes::<f32>(largest, 1usize, 4usize, Reduce::Max);
            if maximum > self.maximums[row] {
                let carried = (self.maximums[row] - maximum).exp();
                self.maximums[row] = maximum;
                self.sums[row] *= carried;
                #[unroll]
                for pair in 0..pairs {
                    self.outputs[comptime![row * pairs + pair]] *= F2::new(carried);
                }
            }
            #[unroll]
            for index in 0..LANE_VALUES {
                let probability = (own[index] - maximum).exp() * PROBABILITY_SCALE;
                self.sums[row] += select(seen[index], probability, 0.0f32);
                weights[comptime![row * LANE_VALUES + index]] =
                    select(seen[index], probability * values.scale(index), 0.0f32);
            }
        }
        #[unroll]
        for index in 0..comptime![pairs * LANE_VALUES] {
            let (pair, key) = comptime![(index / LANE_VALUES, index % LANE_VALUES)];
            let value = values.value_pair(levels, key, pair);
            #[unroll]
            for row in 0..rows {
                let (at, weight) = (comptime![row * pairs + pair], weights[comptime![row * LANE_VALUES + key]]);
                self.outputs[at] = fma(F2::new(weight), value, self.outputs[at]);
            }
        }
    }

    /// Adds up four lanes' sums. Two lanes that are four apart have the halves of a quad, unless the rows are 16-bit.
    fn leave_records(&self, teams: &mut [F4], halves: &mut [F2], lost: bool) {
        let (config, part) = comptime![(self.pass.config, self.pass.part(Side::Values))];
        let (pairs, quads) = comptime![(lane_pieces(part), part.dim / 4)];
        #[unroll]
        for row in 0..config.rows {
            sync_team(config);
            #[unroll]
            for index in 0..pairs {
                let (own, pair) = (self.outputs[comptime![row * pairs + index]], own_piece(index, part));
                let first = across_lanes::<f32>(own.extract(0usize), 1usize, 4usize, Reduce::Sum);
                let second = across_lanes::<f32>(own.extract(1usize), 1usize, 4usize, Reduce::Sum);
                if unit() % 4 == 0 && pair < 2 * quads {
                    halves[team() * 2 * quads + pair] = vector2::<f32>(first, second);
                }
            }
            sync_team(config);
            let record = team() * comptime![config.team_quads()] + comptime![row * config.record()];
            for quad in range_stepped(unit() % 32, quads, 32usize) {
                let (low, high) = (halves[2 * (team() * quads + quad)], halves[2 * (team() * quads + quad) + 1]);
                teams[record + quad] = vector4::<f32>(
                    low.extract(0usize),
                    low.extract(1usize),
                    high.extract(0usize),
                    high.extract(1usize),
                );
            }
            let sum = across_lanes::<f32>(self.sums[row], 1usize, 4usize, Reduce::Sum);
            if unit() % 32 == 0 {
                teams[record + quads] = statistics(self.maximums[row], sum, lost);
            }
        }
    }
}

impl Attend {
    /// The shared memory that this loop has for itself, in each of its passes.
    pub(super) fn portable_bytes(&self) -> usize {
        4 * (self.teams * (self.rows * TILE_KEYS + self.heads.dim) + 2 * 16) + 64
    }
}

/// Leaves each team's records in `teams`, and returns the active splits.
#[cube]
pub fn attend(work: &Work, teams: &mut [F4], queries: &mut [F4], split: usize, #[comptime] pass: Pass) -> usize {
    let (config, spread, rows) = comptime![(pass.config, pass.config.spread(), pass.config.rows)];
    ptx::await_previous(config.target);
    let extent = work.extent();
    let active = extent.active_splits(config);
    if split >= active {
        terminate!();
    }
    for round in 0..comptime![rows.div_ceil(config.teams)] {
        let row = round * config.teams + team();
        let query = prepare_query(&fetch_query(work, row, config), pass);
        #[unroll]
        for quad in 0..comptime![spread.lane_quads()] {
            if row < rows && has_quad(quad, spread) {
                queries[row * comptime![spread.quads()] + own_quad(quad, spread)] = query[quad];
            }
        }
    }
    let (key_levels, value_levels) =
        (Levels::new(comptime![pass.part(Side::Keys)]), Levels::new(comptime![pass.part(Side::Values)]));
    let mut scores = Shared::<[f32]>::new_slice(comptime![config.teams * rows * TILE_KEYS]);
    let mut sights = Sequence::<Sight>::new();
    #[unroll]
    for row in 0..rows {
        sights.push(work.sight(row.runtime()));
    }
    let mut running = Running {
        outputs: filled::<F2>(F2::new(0.0f32), comptime![rows * lane_pieces(pass.part(Side::Values))]),
        maximums: filled::<f32>(NO_SCORE, rows),
        sums: filled::<f32>(0.0f32, rows),
        pass,
    };
    let mut lost = extent.lost;
    let mut step = 0usize;
    let mut next_page = work.page(&extent.block(block_index(split, team(), 0usize, pass), pass), pass);
    sync_cube();
    // All the teams take as many steps as the first, since they may share a plane or a barrier.
    while block_index(split, 0usize, step, pass) < extent.blocks(pass) {
        let wanted = extent.block(block_index(split, team(), step, pass), pass);
        let missing = work.misses(&wanted, next_page, pass);
        let block = Block { key: wanted.key, keys: select(missing, 0usize, wanted.keys), is_first: wanted.is_first };
        let page = select(block.keys > 0, next_page, 0usize);
        lost = lost || missing;
        step += 1;
        next_page = work.page(&extent.block(block_index(split, team(), step, pass), pass), pass);
        let means = mean_products(work, page, &*queries, pass);
        for first in range_stepped(0usize, comptime![pass.block_keys()], TILE_KEYS) {
            let keys = Fetched::new(work, &block, page, first, Side::Keys, pass);
            let values = Fetched::new(work, &block, page, first, Side::Values, pass);
            leave_scores(&mut scores, &keys, &key_levels, &*queries, &means, config);
            running.add(&scores, &sights, &block, first, &values, &value_levels);
        }
    }
    running.leave_records(teams, &mut Shared::<[F2]>::new_slice(comptime![config.teams * config.heads.dim / 2]), lost);
    active
}
