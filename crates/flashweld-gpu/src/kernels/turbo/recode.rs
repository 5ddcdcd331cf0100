//! Moves pages between pools. A cube takes one head's part of one side of a job, and each of its eight *teams* of lanes
//! takes every eighth token.

use cubecl::prelude::*;
use flashweld_core::{
    attention::Dtype,
    kv::{FIRST_TOKENS, JOB_WORDS, KvFormat, Recoding, Side},
    op::{Heads, PAGE_TOKENS},
    operand::{POOLS, Role},
    turbo::{Anchor, Codebook},
};

use super::{
    page::{Part, SCALE_WORDS, field, load_quad, mean_word, unpack_quad},
    rotation::{Spread, has_quad, own_quad, rotate},
};
use crate::{
    Target,
    kernels::{
        F4, Program,
        activations::dot4,
        collective::{Reduce, across_lanes, cube_index, filled, pack_halves, unit},
        operands::{operand, read},
        ptx,
    },
};

const TEAMS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Recode {
    pub heads: Heads,
    pub format: KvFormat,
    pub recoding: Recoding,
    pub target: Target,
}

/// One side of a [`Recode`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Move {
    from: Part,
    to: Part,
    spread: Spread,
}

impl Recode {
    fn spread(&self) -> Spread {
        Spread::new(self.heads.dim, self.target)
    }

    fn of(&self, side: Side) -> Move {
        let [from, to] = self.recoding.formats(self.format).map(|format| Part {
            code: format.code(side),
            side,
            dim: self.heads.dim,
        });
        Move { from, to, spread: self.spread() }
    }

    /// The shared memory in which a part's codes are put together.
    fn image_words(&self) -> usize {
        let words = |part: Part| if part.code.is_coded() { part.runs() * part.code_words() } else { 1 };
        words(self.of(Side::Keys).to).max(words(self.of(Side::Values).to))
    }
}

impl Move {
    fn source(&self) -> Role {
        POOLS[0][self.from.side as usize]
    }

    fn target(&self) -> Role {
        POOLS[1][self.from.side as usize]
    }

    fn units(&self) -> usize {
        TEAMS * self.spread.lanes
    }
}

impl Program for Recode {
    fn name(&self) -> &'static str {
        "recode"
    }

    fn units(&self) -> usize {
        TEAMS * self.spread().lanes
    }

    fn expand(&self, scope: &Scope) {
        recode::expand(scope, *self);
    }
}

/// The words at which a cube's parts start.
#[derive(CubeType)]
struct Job {
    from: usize,
    to: usize,
    /// That of the first tokens, in the coded pool, if the job has them.
    first: usize,
    has_first: bool,
}

#[cube]
fn recode(#[comptime] config: Recode) {
    let (cube, heads) = (cube_index(config.target), comptime![config.heads.kv]);
    let (at, head) = (cube / 2 / heads * JOB_WORDS, cube / 2 % heads);
    let image = Shared::<[Atomic<u32>]>::new_slice(comptime![config.image_words()]);
    ptx::take_turn(config.target);
    let (from, to, first) = (page(at), page(at + 1), page(at + 2));
    #[unroll]
    for side in 0..2usize {
        let own = comptime![config.of(Side::BOTH[side])];
        let (from_words, to_words) = comptime![(own.from.words(), own.to.words())];
        let sources = operand::<u32>(comptime![own.source()]).len() / comptime![heads * from_words];
        let targets = operand::<u32>(comptime![own.target()]).len() / comptime![heads * to_words];
        let encodes = comptime![config.recoding == Recoding::Encode];
        let job = Job {
            from: (from * heads + head) * from_words,
            to: (to * heads + head) * to_words,
            first: (first * heads + head) * comptime![if encodes { to_words } else { from_words }],
            has_first: first < if encodes { targets } else { sources },
        };
        if cube % 2 == side && from < sources && to < targets {
            if comptime![own.to.code.is_coded()] {
                encode(&job, &image, own);
            } else if comptime![own.from.code.is_coded()] {
                decode(&job, own);
            } else {
                copy(job.from, job.to, to_words, own);
            }
            if encodes {
                if job.has_first {
                    copy(job.from, job.first, comptime![FIRST_TOKENS * own.from.dim / 2], own);
                }
            }
        }
    }
}

#[cube]
fn page(at: usize) -> usize {
    read::<u32>(Role::Jobs, at) as usize
}

#[cube]
fn copy(from: usize, to: usize, #[comptime] words: usize, #[comptime] own: Move) {
    let (batch, units) = comptime![(words.div_ceil(own.units()).min(16), own.units())];
    let mut target = operand::<u32>(comptime![own.target()]);
    for first in range_stepped(unit(), words, comptime![batch * units]) {
        let mut loaded = Array::<u32>::new(batch);
        #[unroll]
        for index in 0..batch {
            loaded[index] =
                read::<u32>(comptime![own.source()], from + min(first + index * units, comptime![words - 1]));
        }
        #[unroll]
        for index in 0..batch {
            if first + index * units < words {
                target[to + first + index * units] = loaded[index];
            }
        }
    }
}

/// A lane's part of a token of the source's part at `start`.
#[cube]
fn load_row(start: usize, token: usize, #[comptime] part: Part, #[comptime] own: Move) -> Array<F4> {
    let mut quads = filled::<F4>(F4::new(0.0f32), comptime![own.spread.lane_quads()]);
    #[unroll]
    for index in 0..comptime![own.spread.lane_quads()] {
        if has_quad(index, own.spread) {
            quads[index] =
                load_quad(&operand::<u32>(comptime![own.source()]), start, token, own_quad(index, own.spread), part);
        }
    }
    quads
}

/// Rounds to the nearest finite f16s. NaN stays NaN.
#[cube]
fn pack_finite(low: f32, high: f32) -> u32 {
    pack_halves(finite(low), finite(high))
}

#[cube]
fn finite(value: f32) -> f32 {
    select(value > 65504.0f32, 65504.0f32, select(value < -65504.0f32, -65504.0f32, value))
}

#[cube]
fn decode(job: &Job, #[comptime] own: Move) {
    let mut target = operand::<u32>(comptime![own.target()]);
    for round in 0..comptime![PAGE_TOKENS / TEAMS] {
        let token = round * TEAMS + unit() / own.spread.lanes;
        let mut quads = load_row(job.from, token, own.from, own);
        rotate(&mut quads, true, own.spread);
        #[unroll]
        for index in 0..comptime![own.spread.lane_quads()] {
            if has_quad(index, own.spread) {
                let word = token * comptime![own.to.dim / 2] + 2 * own_quad(index, own.spread);
                #[unroll]
                for pair in 0..2usize {
                    let quad = quads[index];
                    let mut halves =
                        pack_finite(quad.extract(comptime![2 * pair]), quad.extract(comptime![2 * pair + 1]));
                    if job.has_first && token < FIRST_TOKENS {
                        halves = read::<u32>(comptime![own.source()], job.first + word + pair);
                    }
                    target[job.to + word + pair] = halves;
                }
            }
        }
    }
}

/// The rotated and rounded mean of a page of keys, which each team finds for itself and the first one stores.
#[cube]
fn take_mean(job: &Job, #[comptime] own: Move) -> Array<F4> {
    let (count, skipped) = (comptime![own.spread.lane_quads()], select(job.has_first, FIRST_TOKENS, 0usize));
    let mut mean = filled::<F4>(F4::new(0.0f32), count);
    for first in range_stepped(skipped, PAGE_TOKENS, FIRST_TOKENS) {
        #[unroll]
        for token in 0..FIRST_TOKENS {
            let row = load_row(job.from, first + token, own.from, own);
            #[unroll]
            for index in 0..count {
                mean[index] += row[index];
            }
        }
    }
    rotate(&mut mean, false, own.spread);
    let mut target = operand::<u32>(comptime![own.target()]);
    #[unroll]
    for index in 0..count {
        let quad = mean[index] / F4::new(f32::cast_from(PAGE_TOKENS - skipped));
        let low = pack_finite(quad.extract(0usize), quad.extract(1usize));
        let high = pack_finite(quad.extract(2usize), quad.extract(3usize));
        if unit() < own.spread.lanes && has_quad(index, own.spread) {
            let word = job.to + mean_word(own_quad(index, own.spread), own.to);
            target[word] = low;
            target[word + 1] = high;
        }
        mean[index] = unpack_quad(low, high, Dtype::F16);
    }
    mean
}

#[cube]
fn encode(job: &Job, image: &[Atomic<u32>], #[comptime] own: Move) {
    let (part, count) = comptime![(own.to, own.spread.lane_quads())];
    let (words, team) = (comptime![part.runs() * part.code_words()], unit() / own.spread.lanes);
    let mut target = operand::<u32>(comptime![own.target()]);
    for word in range_stepped(unit(), words, comptime![own.units()]) {
        image[word].store(0u32);
    }
    let mean = if comptime![part.has_mean()] { take_mean(job, own) } else { filled::<F4>(F4::new(0.0f32), count) };
    sync_cube();
    let mut earlier_scale = 0.0f32;
    for round in 0..comptime![PAGE_TOKENS / TEAMS] {
        let token = round * TEAMS + team;
        let mut row = load_row(job.from, token, own.from, own);
        rotate(&mut row, false, own.spread);
        #[unroll]
        for index in 0..count {
            row[index] -= mean[index];
        }
        let (inverse, scale) = fit(&row, own);
        if round % 2 == 1 && unit() % own.spread.lanes == 0 {
            target[job.to + 4 * team + round / 2] = pack_finite(earlier_scale, scale);
        }
        earlier_scale = scale;
        #[unroll]
        for element in 0..comptime![4 * count] {
            let index = comptime![element / 4];
            let (code, _) = nearest(row[index].extract(comptime![element % 4]) * inverse, part);
            if has_quad(index, own.spread) {
                #[unroll]
                for piece in 0..comptime![part.fields()] {
                    let at = field(token, 4 * own_quad(index, own.spread) + comptime![element % 4], piece, part);
                    image[at.run * comptime![part.code_words()] + at.word]
                        .fetch_or(((code >> at.first_bit) & at.mask) << at.shift);
                }
            }
        }
    }
    sync_cube();
    for word in range_stepped(unit(), words, comptime![own.units()]) {
        let (run, within) = (word / comptime![part.code_words()], word % comptime![part.code_words()]);
        target[job.to + SCALE_WORDS + run * comptime![part.run_words()] + within] = image[word].load();
    }
}

/// The code nearest to `y`, and its value.
#[cube]
fn nearest(y: f32, #[comptime] part: Part) -> (u32, f32) {
    let (zero, unit) = comptime![(part.book().zero, part.book().unit)];
    if comptime![part.book().is_uniform()] {
        let level = min(max(fma(y, comptime![1.0 / unit], zero), 0.0f32), comptime![2.0 * zero]).round();
        (u32::cast_from(level), (level - zero) * unit)
    } else {
        let half = comptime![1u32 << (part.code.bits() - 1)];
        let mut above = 0u32;
        let mut value = comptime![part.book().value(half as u8)].runtime();
        #[unroll]
        for code in comptime![half + 1]..comptime![2 * half] {
            let passed = y.abs() > comptime![part.book().thresholds()[code as usize - 1]];
            above += u32::cast_from(passed);
            value = select(passed, comptime![part.book().value(code as u8)], value);
        }
        (select(y > 0.0, half + above, comptime![half - 1] - above), select(y > 0.0, value, -value))
    }
}

/// What a row is multiplied by to find its codes, and its scale, by the rule of [`Codebook::encode`].
#[cube]
fn fit(row: &Array<F4>, #[comptime] own: Move) -> (f32, f32) {
    let (part, lanes, count) = comptime![(own.to, own.spread.lanes, own.spread.lane_quads())];
    let mut squares = 0.0f32;
    let mut largest = 0.0f32;
    #[unroll]
    for index in 0..count {
        squares = dot4(row[index], row[index], squares);
        #[unroll]
        for element in 0..4usize {
            largest = max(largest, row[index].extract(element).abs());
        }
    }
    squares = across_lanes::<f32>(squares, 1usize, lanes, Reduce::Sum);
    let anchor = if comptime![part.book().anchor() == Anchor::Rms] {
        (squares * comptime![1.0 / part.dim as f32]).sqrt()
    } else {
        across_lanes::<f32>(largest, 1usize, lanes, Reduce::Max)
    };
    let mut best_fit = comptime![-1.0f32].runtime();
    let mut best_inverse = 0.0f32;
    let mut best_energy = 1.0f32;
    for trial in 0..comptime![part.book().trials().len()] {
        let mut factor = 0.0f32;
        #[unroll]
        for index in 0..comptime![part.book().trials().len()] {
            factor = select(trial == index, comptime![part.book().trials()[index]], factor);
        }
        let inverse = 1.0 / (factor * max(anchor, comptime![Codebook::LEAST_ANCHOR]));
        let mut dot = 0.0f32;
        let mut energy = 0.0f32;
        #[unroll]
        for element in 0..comptime![4 * count] {
            let x = row[comptime![element / 4]].extract(comptime![element % 4]);
            let (_, value) = nearest(x * inverse, part);
            dot = fma(x, value, dot);
            energy += select(has_quad(comptime![element / 4], own.spread), value * value, 0.0f32);
        }
        dot = across_lanes::<f32>(dot, 1usize, lanes, Reduce::Sum);
        energy = across_lanes::<f32>(energy, 1usize, lanes, Reduce::Sum);
        if dot * dot / energy > best_fit {
            best_fit = dot * dot / energy;
            best_inverse = inverse;
            best_energy = energy;
        }
    }
    (best_inverse, (squares / best_energy).sqrt())
}
