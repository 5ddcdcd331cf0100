//! Draws tokens. Each filter comes down to a floor under the logits, which selection finds without a sort.

use flashweld_core::{
    operand::{Operands, Role},
    sampling::{Sampling, draw_key, gumbel},
};

use super::{
    Routine,
    operands::{Views, scratch_bytes},
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

/// No [`gumbel`] noise is larger.
const MAX_NOISE: f32 = 16.7;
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
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        if temperature > 0.0 && (top_k > 0 || top_p < 1.0) { self.vocabulary } else { 0 }
    }

    #[inline(always)]
    fn draw(&self, logits: &[f32], key: u32, room: &mut [f32]) -> u32 {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let Some(likeliest) = self.first_largest(logits) else { return u32::MAX };
        let top = logits[likeliest];
        if temperature == 0.0 {
            return likeliest as u32;
        }
        let mut floor = f32::MIN;
        if (1..logits.len()).contains(&(top_k as usize)) {
            floor = self.top_k_floor(logits, room);
        }
        if top_p < 1.0 {
            floor = self.top_p_floor(logits, floor, top, room);
        }
        floor = floor.max(top + temperature * min_p.ln());

        let (mut best, mut best_score) = (likeliest, gumbel(key, likeliest as u32));
        floor = floor.max(top + temperature * (best_score - MAX_NOISE));
        self.for_each_from(logits, floor, |token, logit| {
            let score = (logit - top) / temperature + gumbel(key, token as u32);
            if score > best_score || score == best_score && token < best {
                (best, best_score) = (token, score);
            }
            floor
        });
        best as u32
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

    /// Calls `visit` with each token whose logit is at least `floor`. It returns the floor from then on.
    #[inline(always)]
    fn for_each_from(&self, logits: &[f32], mut floor: f32, mut visit: impl FnMut(usize, f32) -> f32) {
        for (index, run) in logits.chunks(RUN).enumerate() {
            if self.largest(run) < floor {
                continue;
            }
            for (offset, &logit) in run.iter().enumerate() {
                if logit >= floor {
                    floor = visit(index * RUN + offset, logit);
                }
            }
        }
    }

    /// The `top_k`th largest logit. Candidates gather in `room`, and are cut back to `top_k` as they double.
    #[inline(always)]
    fn top_k_floor(&self, logits: &[f32], room: &mut [f32]) -> f32 {
        let top_k = self.sampling.top_k as usize;
        let (capacity, mut len, mut floor) = (room.len().min(2 * top_k), 0, f32::MIN);
        self.for_each_from(logits, floor, |_, logit| {
            room[len] = logit;
            len += 1;
            if len == capacity {
                (floor, len) = (move_largest_first(&mut room[..len], top_k), top_k);
            }
            floor
        });
        if len < top_k { floor } else { move_largest_first(&mut room[..len], top_k) }
    }

    /// The least logit of the fewest that hold `top_p` of the probability from `floor` up.
    #[inline(always)]
    fn top_p_floor(&self, logits: &[f32], floor: f32, top: f32, room: &mut [f32]) -> f32 {
        let mut len = 0;
        self.for_each_from(logits, floor, |_, logit| {
            room[len] = logit;
            len += 1;
            floor
        });
        let mut undecided = &mut room[..len];
        let mut missing = f64::from(self.sampling.top_p) * self.mass(undecided, top);
        while undecided.len() > 1 {
            let middle = undecided.len() / 2;
            move_largest_first(undecided, middle);
            let (larger, smaller) = undecided.split_at_mut(middle);
            let mass = self.mass(larger, top);
            (undecided, missing) = if mass >= missing { (larger, missing) } else { (smaller, missing - mass) };
        }
        undecided[0]
    }

    /// The probability of some logits, in units of that of `top`.
    #[inline(always)]
    fn mass(&self, logits: &[f32], top: f32) -> f64 {
        let (simd, mut mass) = (self.simd, 0.0);
        for run in logits.chunks(RUN) {
            let mut sums = simd.splat(0.0);
            for logits in run.chunks(LANES) {
                let below = simd.sub(simd.load_padded(logits, f32::NEG_INFINITY), simd.splat(top));
                sums = simd.add(sums, simd.exp(simd.div(below, simd.splat(self.sampling.temperature))));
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
