//! Draws a token from a row of logits, with a cube for each row and no sorting.
//!
//! The draw is the kept token with the largest `logit / temperature + Gumbel noise`. The cube finds the best token
//! above a cut, and asks whether top-k and top-p keep it. If they do not, they keep no smaller logit either, so that
//! logit becomes the cut. The likeliest token is always kept, and most draws end in the first round.
//!
//! Each unit first shortlists its few largest logits. If those hold all of top-k, the row is never read again.

use cubecl::prelude::*;
use flashweld_core::{
    operand::Role,
    sampling::{MIX_INCREMENT, MIX_MULTIPLIERS},
};

use super::{
    Program,
    collective::{Reduce, across_cube, cube_index, filled, minus_infinity, plane_results, unit},
    operands::{Setting, operand, read, real_setting, setting},
    ptx,
};
use crate::Target;

/// A token further below the likeliest than the noise's range cannot win.
const NOISE_RANGE: f32 = 20.0;
/// A token this far below the likeliest adds nothing to an f32 sum of probabilities.
const NEGLIGIBLE_GAP: f32 = 40.0;
const BISECTIONS: u32 = 48;
const LOADS_IN_FLIGHT: usize = 16;
const SHORTLIST: usize = 4;
const INFINITY: u32 = f32::INFINITY.to_bits();

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sample {
    pub vocabulary: usize,
    pub greedy: bool,
    pub target: Target,
}

impl Program for Sample {
    fn name(&self) -> &'static str {
        "sample"
    }

    fn units(&self) -> usize {
        self.target.row_units()
    }

    fn expand(&self, scope: &Scope) {
        sample::expand(scope, *self);
    }
}

#[cube]
fn mix(value: u32) -> u32 {
    let first = value + MIX_INCREMENT;
    let second = (first ^ (first >> 16)) * comptime![MIX_MULTIPLIERS[0]];
    let third = (second ^ (second >> 13)) * comptime![MIX_MULTIPLIERS[1]];
    third ^ (third >> 16)
}

#[cube]
fn gumbel(draw_key: u32, token: u32) -> f32 {
    let uniform = (f32::cast_from(mix(mix(token) ^ draw_key) >> 9) + 0.5) * comptime![1.0 / (1 << 23) as f32];
    // Near 1 a shader's logarithm has no relative accuracy, and that is where the winning noise comes from.
    let rest = 1.0 - uniform;
    -select(rest < 0.01, rest + rest * rest * (0.5 + rest / 3.0), -uniform.ln()).ln()
}

#[derive(CubeType)]
struct Row {
    start: usize,
    planes: Shared<[f32]>,
    /// The unit's largest logits, in falling order, and their tokens.
    short_logits: Array<f32>,
    short_tokens: Array<usize>,
    /// Whether the shortlists stand for the row.
    is_short: Array<bool>,
    #[cube(comptime)]
    config: Sample,
}

/// Turns NaN into +∞, so that it is the best of its row, which is then refused.
#[cube]
fn spoiled_first(logit: f32) -> f32 {
    let bits = u32::reinterpret(logit);
    f32::reinterpret(select(bits & 0x7FFF_FFFF > INFINITY, INFINITY, bits))
}

/// The logarithm of a token's probability over that of the likeliest.
#[cube]
fn gap(logit: f32, top: f32) -> f32 {
    select(logit == top, 0.0f32, (logit - top) / real_setting(Setting::Real))
}

#[cube]
impl Row {
    /// The first token of each of the unit's loads of the row, or of its shortlist, is below this.
    fn end(&self) -> usize {
        select(self.is_short[0], comptime![self.config.target.row_units()], comptime![self.config.vocabulary])
    }

    /// The unit's shortlist, or its logits from token `first`, a cube's width apart, with their tokens. The rest is -∞.
    fn load(&self, first: usize) -> (Array<f32>, Array<usize>) {
        let mut logits = filled::<f32>(minus_infinity(comptime![self.config.target]), LOADS_IN_FLIGHT);
        let mut tokens = Array::<usize>::new(LOADS_IN_FLIGHT);
        #[unroll]
        for load in 0..LOADS_IN_FLIGHT {
            tokens[load] = first + comptime![load * self.config.target.row_units()];
            if !self.is_short[0] && tokens[load] < comptime![self.config.vocabulary] {
                logits[load] = read::<f32>(Role::Input, self.start + tokens[load]);
            }
        }
        if self.is_short[0] {
            #[unroll]
            for place in 0..SHORTLIST {
                logits[place] = self.short_logits[place];
                tokens[place] = self.short_tokens[place];
            }
        }
        (logits, tokens)
    }

    /// Makes the shortlists, and lets them stand for the row.
    fn shortlist(&mut self) {
        for first in range_stepped(unit(), self.end(), comptime![self.config.target.row_units() * LOADS_IN_FLIGHT]) {
            let (logits, tokens) = self.load(first);
            #[unroll]
            for load in 0..LOADS_IN_FLIGHT {
                let logit = spoiled_first(logits[load]);
                if logit > self.short_logits[comptime![SHORTLIST - 1]] {
                    #[unroll]
                    for step in 0..SHORTLIST {
                        let (place, before) = comptime![(SHORTLIST - 1 - step, SHORTLIST.saturating_sub(2 + step))];
                        let moves_down = comptime![place > 0] && logit > self.short_logits[before];
                        if logit > self.short_logits[place] {
                            self.short_logits[place] = select(moves_down, self.short_logits[before], logit);
                            self.short_tokens[place] = select(moves_down, self.short_tokens[before], tokens[load]);
                        }
                    }
                }
            }
        }
        self.is_short[0] = true;
    }

    /// Goes back to the whole row, unless all that the shortlists may have left out is outside top-k, or negligible.
    fn check_shortlists(&mut self, top: f32) {
        let left_out = self.reduce(self.short_logits[comptime![SHORTLIST - 1]], Reduce::Max);
        let (above, _) = self.above(left_out, top);
        let has_top_k = setting(Setting::TopK) > 0 && above >= f32::cast_from(setting(Setting::TopK));
        self.is_short[0] = has_top_k || gap(left_out, top) < -NEGLIGIBLE_GAP;
    }

    fn reduce(&mut self, value: f32, #[comptime] how: Reduce) -> f32 {
        across_cube(value, &mut self.planes, how, comptime![self.config.target])
    }

    /// The first token with the best score, or `u32::MAX` if that is infinite. The score is the logit, or with `noisy` the noisy gap of
    /// the tokens above `cut` that min-p keeps.
    fn best(&mut self, top: f32, cut: f32, draw_key: u32, #[comptime] noisy: bool) -> u32 {
        let units = comptime![self.config.target.row_units()];
        let mut best = minus_infinity(comptime![self.config.target]);
        let mut winner = 0usize;
        for first in range_stepped(unit(), self.end(), comptime![units * LOADS_IN_FLIGHT]) {
            let (logits, tokens) = self.load(first);
            #[unroll]
            for load in 0..LOADS_IN_FLIGHT {
                let token = tokens[load];
                let mut score = spoiled_first(logits[load]);
                if noisy {
                    let gap = gap(logits[load], top);
                    score = minus_infinity(comptime![self.config.target]);
                    if logits[load] > cut && gap >= max(real_setting(Setting::LogMinP), -NOISE_RANGE) {
                        score = gap + gumbel(draw_key, token as u32);
                    }
                }
                if score > best {
                    best = score;
                    winner = token;
                }
            }
        }
        let overall = self.reduce(best, Reduce::Max);
        // Ids are exact as floats, since a row has at most 2²⁴.
        let first = -self.reduce(select(best == overall, -f32::cast_from(winner), f32::MIN), Reduce::Max);
        select(u32::reinterpret(overall) & INFINITY != INFINITY, u32::cast_from(first), u32::MAX)
    }

    /// How many logits are above `cut`, and their probability over that of the likeliest token.
    fn above(&mut self, cut: f32, top: f32) -> (f32, f32) {
        let stride = comptime![self.config.target.row_units() * LOADS_IN_FLIGHT];
        let mut count = 0.0f32;
        let mut mass = 0.0f32;
        for first in range_stepped(unit(), self.end(), stride) {
            let (logits, _) = self.load(first);
            #[unroll]
            for load in 0..LOADS_IN_FLIGHT {
                if logits[load] > cut {
                    count += 1.0;
                    mass += gap(logits[load], top).exp();
                }
            }
        }
        (self.reduce(count, Reduce::Sum), self.reduce(mass, Reduce::Sum))
    }

    /// Whether top-k and top-p keep a logit below the top.
    fn keeps(&mut self, logit: f32, top: f32) -> bool {
        let top_k = select(setting(Setting::TopK) == 0, f32::MAX, f32::cast_from(setting(Setting::TopK)));
        let top_p = real_setting(Setting::TopP);
        let mut kept = true;
        if top_k < f32::MAX || top_p < 1.0 {
            let (rank, ahead) = self.above(logit, top);
            kept = rank < top_k;
            if kept && top_p < 1.0 {
                // Top-p is a share of what top-k leaves. Cuts on either side of the k-th logit bound that mass, so
                // bisect only until the bounds decide.
                let mut low = top - NEGLIGIBLE_GAP * real_setting(Setting::Real);
                let mut high = logit;
                for attempt in 0..BISECTIONS {
                    let cut = select(attempt == 0, low, 0.5 * (low + high));
                    let (count, mass) = self.above(cut, top);
                    let inside = ahead < top_p * mass;
                    let at_most_top_k = count <= top_k;
                    let at_least_top_k = count >= top_k || attempt == 0;
                    if at_least_top_k && !inside {
                        kept = false;
                        break;
                    }
                    if at_most_top_k && inside {
                        break;
                    }
                    low = select(at_least_top_k, cut, low);
                    high = select(at_least_top_k, high, cut);
                }
            }
        }
        kept
    }
}

#[cube]
fn sample(#[comptime] config: Sample) {
    let index = cube_index(config.target);
    let mut row = Row {
        start: index * config.vocabulary,
        planes: plane_results(config.target),
        short_logits: filled::<f32>(minus_infinity(config.target), SHORTLIST),
        short_tokens: filled::<usize>(0usize, SHORTLIST),
        is_short: filled::<bool>(false, 1usize),
        config,
    };
    let mut counters = operand::<u32>(Role::Positions);
    ptx::take_turn(config.target);
    let counter = counters[index];
    if comptime![!config.greedy] {
        row.shortlist();
    }
    let mut token = row.best(0.0f32, 0.0f32, 0u32, false);
    if comptime![!config.greedy] {
        if token != u32::MAX {
            let logits = operand::<f32>(Role::Input);
            let top = logits[row.start + token as usize];
            row.check_shortlists(top);
            let draw_key = mix(mix(setting(Setting::NoiseKey) ^ read::<u32>(Role::Seeds, index)) ^ counter);
            let mut cut = minus_infinity(config.target);
            loop {
                token = row.best(top, cut, draw_key, true);
                cut = logits[row.start + token as usize];
                if cut == top {
                    break;
                }
                if row.keeps(cut, top) {
                    break;
                }
            }
        }
    }
    if unit() == 0 {
        let mut tokens = operand::<u32>(Role::Tokens);
        tokens[index] = token;
        counters[index] = select(counter == u32::MAX, counter, counter + 1);
    }
}
