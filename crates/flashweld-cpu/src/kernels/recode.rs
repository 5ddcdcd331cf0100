//! Pages to TurboQuant and back.
//!
//! An item is one side of one KV head, in the target pages whose numbers leave one remainder. So no two threads write
//! the same bytes, whatever the jobs are.

use bytemuck::{cast_slice, cast_slice_mut};
use flashweld_core::{
    kv::{FIRST_TOKENS, JOB_WORDS, KvFormat, Recoding, Side},
    op::Heads,
    operand::{Operands, POOLS, Role},
    turbo::Codebook,
};
use half::f16;

use super::{
    Routine,
    coder::Coder,
    operands::{Target, Views},
};
use crate::{pool::Pool, simd::Simd};

pub(super) struct Recode<S> {
    pub simd: S,
    pub heads: Heads,
    pub format: KvFormat,
    pub recoding: Recoding,
    /// The remainders of target pages.
    pub classes: usize,
}

/// A job whose pages are in their pools.
struct Job {
    source: usize,
    target: usize,
    first_tokens: Option<usize>,
}

impl<S: Simd> Recode<S> {
    /// Does what the jobs ask of one item.
    ///
    /// # Safety
    /// No other thread has this item.
    unsafe fn run_item(&self, item: usize, jobs: impl Iterator<Item = Job>, pools: [(&[u8], Target<'_, u8>); 2]) {
        let (Heads { kv, dim, .. }, class) = (self.heads, item / 2 / self.heads.kv);
        let (side, head, (sources, targets)) = (Side::BOTH[item % 2], item / 2 % kv, pools[item % 2]);
        let [from, to] = self.recoding.formats(self.format).map(|format| format.code(side).part_bytes(side, dim));
        let source = |page: usize| &sources[(page * kv + head) * from..][..from];
        let target = |page: usize| {
            // SAFETY: this head's parts of the pages of this class are the item's own, and it holds one at a time.
            (page % self.classes == class).then(|| unsafe { targets.part_mut((page * kv + head) * to, to) })
        };
        let first_rows = ..FIRST_TOKENS * dim * size_of::<f16>();
        let coder = Codebook::of(self.format.code(side)).map(|book| Coder::new(self.simd, book, side, dim));
        for job in jobs {
            if let Some(target) = target(job.target) {
                match (self.recoding, &coder) {
                    (Recoding::Encode, Some(coder)) => {
                        let unaveraged = job.first_tokens.map_or(0, |_| FIRST_TOKENS);
                        coder.encode(cast_slice(source(job.source)), unaveraged, target);
                    }
                    (Recoding::Decode, Some(coder)) => coder.decode(source(job.source), cast_slice_mut(target)),
                    _ => target.copy_from_slice(source(job.source)),
                }
                if let (Recoding::Decode, Some(page)) = (self.recoding, job.first_tokens) {
                    target[first_rows].copy_from_slice(&source(page)[first_rows]);
                }
            }
            if let Some(target) = job.first_tokens.filter(|_| self.recoding == Recoding::Encode).and_then(target) {
                target[first_rows].copy_from_slice(&source(job.source)[first_rows]);
            }
        }
    }
}

impl<S: Simd> Routine for Recode<S> {
    fn description(&self) -> String {
        format!("{:?} of {} pages, a head's keys or values at a time", self.recoding, self.format)
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let pools = [0, 1].map(|side| (views.read::<u8>(POOLS[0][side]), views.write::<u8>(POOLS[1][side])));
        let [from, to] = self.recoding.formats(self.format).map(|format| format.page_bytes(Side::Keys, self.heads));
        let (sources, targets) = (pools[0].0.len() / from, pools[0].1.len() / to);
        let coded = if self.recoding == Recoding::Encode { targets } else { sources };
        let jobs = views.read::<[u32; JOB_WORDS]>(Role::Jobs).iter().filter_map(|job| {
            let [source, target, first] = job.map(|page| page as usize);
            let first_tokens = (first < coded).then_some(first);
            (source < sources && target < targets).then_some(Job { source, target, first_tokens })
        });
        let item_bytes = jobs.clone().count() * (from + to) / self.heads.kv / self.classes;
        pool.split(2 * self.heads.kv * self.classes, item_bytes, |items| {
            for item in items {
                // SAFETY: the pool gives each item to one thread.
                unsafe { self.run_item(item, jobs.clone(), pools) };
            }
        });
    }
}
