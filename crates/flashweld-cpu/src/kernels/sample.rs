//! Draws tokens. Each filter comes down to a floor under the logits, and none needs a sort.

use flashweld_core::{
    operand::{Operands, Role},
    sampling::{Sampling, draw_key, gumbel, uniform},
};

use super::{
    Routine,
    operands::{Views, scratch_bytes},
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd, padded},
};

/// No [`gumbel`] noise is larger.
const MAX_NOISE: f32 = 16.7;
/// Far more than the rounding of a score.
const SCORE_MARGIN: f32 = 1e-3;
/// The logits that are searched one by one only if their largest matters.
const RUN: usize = 16 * LANES;

pub(super) struct Sample<S> {
    pub simd: S,
    pub tokens: usize,
    pub vocabulary: usize,
    pub sampling: Sampling,
    /// The rows that can be drawn from at once, each with its own part of the workspace.
    pub slots: usize,
}

impl<S: Simd> Sample<S> {
    fn slot_len(&self) -> usize {
        let Sampling { temperature, top_k, .. } = self.sampling;
        if temperature > 0.0 && top_k > 0 { self.vocabulary } else { 0 }
    }

    #[inline(always)]
    fn draw(&self, logits: &[f32], key: u32, room: &mut [f32]) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let Some(likeliest) = self.first_largest(logits) else { return u32::MAX };
        let top = logits[likeliest];
        if temperature == 0.0 {
            return likeliest as u32;
        }
        let has_top_k = (1..logits.len()).contains(&(top_k as usize));
        let top_k_floor = if has_top_k { self.top_k_floor(logits, room) } else { f32::MIN };
        let mut winner = self.winner(logits, likeliest, key, top_k_floor.max(top + temperature * min_p.ln()));
        if top_p < 1.0 && logits[winner] < top {
            // A winner that top-p keeps also wins among those kept. Any other rules out all that are no likelier, so
            // there are about 1 - ln(top_p) rounds.
            let kept = f64::from(top_p) * self.mass(logits, top_k_floor, top);
            while self.mass(logits, logits[winner].next_up(), top) >= kept {
                winner = self.winner(logits, likeliest, key, logits[winner].next_up());
            }
        }
        winner as u32
    }

    /// The token from `floor` up with the best score, which is its noise plus its logit's [`Self::exponent`].
    #[inline(always)]
    fn winner(&self, logits: &[f32], likeliest: usize, key: u32, floor: f32) -> usize {
        let (simd, top, temperature) = (self.simd, logits[likeliest], self.sampling.temperature);
        let (mut best, mut best_score) = (likeliest, gumbel(key, likeliest as u32));
        for (index, run) in logits.chunks(RUN).enumerate() {
            if self.largest(run) < floor.max(top + temperature * (best_score - MAX_NOISE)) {
                continue;
            }
            for (first, logits) in (index * RUN..).step_by(LANES).zip(run.chunks(LANES)) {
                // The noise is at most -ln(1 - uniform), which rules out nearly every token without a logarithm.
                let mut tails = [0.0; LANES];
                for (lane, tail) in tails.iter_mut().enumerate() {
                    *tail = 1.0 - uniform(key, first as u32 + lane as u32);
                }
                let lead = simd.sub(self.exponent(logits, floor, top), simd.splat(best_score - SCORE_MARGIN));
                if simd.largest(simd.sub(simd.exp(lead), simd.load(&tails))) < 0.0 {
                    continue;
                }
                for (token, &logit) in (first..).zip(logits).filter(|&(_, &logit)| logit >= floor) {
                    let score = (logit - top) / temperature + gumbel(key, token as u32);
                    if score > best_score || score == best_score && token < best {
                        (best, best_score) = (token, score);
                    }
                }
            }
        }
        best
    }

    /// The logarithms of up to 16 tokens' probabilities, in units of that of `top`. They are -∞ below `floor`.
    #[inline(always)]
    fn exponent(&self, logits: &[f32], floor: f32, top: f32) -> S::Floats {
        let (simd, mut lanes) = (self.simd, padded(logits, f32::NEG_INFINITY));
        for logit in &mut lanes {
            *logit = if *logit < floor { f32::NEG_INFINITY } else { *logit };
        }
        simd.div(simd.sub(simd.load(&lanes), simd.splat(top)), simd.splat(self.sampling.temperature))
    }

    /// The largest, if none is NaN.
    #[inline(always)]
    fn largest(&self, logits: &[f32]) -> f32 {
        let mut largest = self.simd.splat(f32::NEG_INFINITY);
        for logits in logits.chunks(LANES) {
            largest = self.simd.max(self.simd.load_padded(logits, f32::NEG_INFINITY), largest);
        }
        self.simd.largest(largest)
    }

    /// `None` if any logit is NaN or +∞, or all are -∞.
    #[inline(always)]
    fn first_largest(&self, logits: &[f32]) -> Option<usize> {
        let (simd, zero) = (self.simd, self.simd.splat(0.0));
        let (mut top, mut start) = (f32::NEG_INFINITY, None);
        for (index, run) in logits.chunks(RUN).enumerate() {
            let (mut largest, mut poison) = (simd.splat(f32::NEG_INFINITY), zero);
            for logits in run.chunks(LANES) {
                let logits = simd.load_padded(logits, f32::NEG_INFINITY);
                largest = simd.max(logits, largest);
                // Zero times NaN or +∞ is NaN.
                poison = simd.mul_add(simd.max(zero, logits), zero, poison);
            }
            if simd.sum(poison).is_nan() {
                return None;
            }
            let largest = simd.largest(largest);
            if largest > top {
                (top, start) = (largest, Some(index * RUN));
            }
        }
        (start?..logits.len()).find(|&token| logits[token] == top)
    }

    /// The `top_k`th largest logit. Candidates gather in `room`, and are cut back to `top_k` as they double.
    #[inline(always)]
    fn top_k_floor(&self, logits: &[f32], room: &mut [f32]) -> f32 {
        let top_k = self.sampling.top_k as usize;
        let (capacity, mut len, mut floor) = (room.len().min(2 * top_k), 0, f32::MIN);
        for run in logits.chunks(RUN) {
            if self.largest(run) < floor {
                continue;
            }
            for &logit in run {
                if logit >= floor {
                    room[len] = logit;
                    len += 1;
                    if len == capacity {
                        (floor, len) = (move_largest_first(&mut room[..len], top_k), top_k);
                    }
                }
            }
        }
        if len < top_k { floor } else { move_largest_first(&mut room[..len], top_k) }
    }

    /// The probability of the logits from `floor` up, in units of that of `top`.
    #[inline(always)]
    fn mass(&self, logits: &[f32], floor: f32, top: f32) -> f64 {
        let (simd, mut mass) = (self.simd, 0.0);
        for run in logits.chunks(RUN) {
            if self.largest(run) < floor {
                continue;
            }
            let mut sums = simd.splat(0.0);
            for logits in run.chunks(LANES) {
                sums = simd.add(sums, simd.exp(self.exponent(logits, floor, top)));
            }
            mass += f64::from(simd.sum(sums));
        }
        mass
    }
}

/// Moves the `count` largest to the front, and returns the least of them.
fn move_largest_first(logits: &mut [f32], count: usize) -> f32 {
    *logits.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1
}

impl<S: Simd> Routine for Sample<S> {
    fn description(&self) -> String {
        let method = if self.sampling.temperature == 0.0 { "the first largest logit" } else { "Gumbel-max sampling" };
        format!("{method}, a row at a time")
    }

    fn scratch_bytes(&self) -> usize {
        scratch_bytes(self.slots * self.slot_len() * size_of::<f32>())
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let Self { simd, tokens, vocabulary, sampling, slots } = *self;
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (logits, scratch) = (views.read::<f32>(Role::Input), views.scratch());
        let seeds = views.read::<u32>(Role::Seeds);
        let (counters, ids) = (views.write::<u32>(Role::Positions), views.write::<u32>(Role::Tokens));
        pool.split(slots, size_of_val(logits) / slots, |items| {
            for slot in items {
                // SAFETY: only this thread has this slot.
                let room = unsafe { scratch.part_mut(slot * self.slot_len(), self.slot_len()) };
                for row in (slot..tokens).step_by(slots) {
                    // SAFETY: each row belongs to one slot.
                    let (counter, id) = unsafe { (&mut counters.part_mut(row, 1)[0], &mut ids.part_mut(row, 1)[0]) };
                    let key = draw_key(sampling.key(), seeds[row], *counter);
                    *id = simd.vectorize(
                        #[inline(always)]
                        || self.draw(&logits[row * vocabulary..][..vocabulary], key, room),
                    );
                    *counter = counter.saturating_add(1);
                }
            }
        });
    }
}
