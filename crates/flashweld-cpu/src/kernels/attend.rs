//! Decode attention over the paged f16 cache.
//!
//! An item is one token, one KV head and one *split* of the token's pages. It takes a page at a time, with online
//! softmax: up to four query heads share each key and value that is widened, and the rest of a larger group finds the
//! page in cache. A second step merges the splits in order. They depend on the token's length alone, so its bits do
//! not depend on the threads or on the other tokens.

use flashweld_core::{
    op::{Heads, NO_POSITION, PAGE_TOKENS},
    operand::{Operands, Role},
};
use half::f16;

use super::{
    Routine,
    operands::{PageTable, Views, scratch_bytes},
    page::{self, PASS_HEADS, Page, Vector, state_len},
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd, prefetch_range},
};

const MAX_SPLITS: usize = 32;
/// The workspace of the tokens that are attended together.
const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Attend<S> {
    pub simd: S,
    pub tokens: usize,
    pub heads: Heads,
    pub scale: f32,
}

/// What the items of a run read.
#[derive(Clone, Copy)]
struct Cache<'a> {
    queries: &'a [f32],
    keys: &'a [f16],
    values: &'a [f16],
    positions: &'a [u32],
    page_table: PageTable<'a>,
}

impl Cache<'_> {
    /// The pages of a token, or none if it takes no part or is past its row of the table.
    fn pages(&self, token: usize) -> &[u32] {
        let position = self.positions[token];
        self.page_table.pages(token, position).filter(|_| position != NO_POSITION).unwrap_or_default()
    }
}

fn splits(pages: usize) -> usize {
    pages.min(MAX_SPLITS)
}

impl<S: Simd> Attend<S> {
    fn token_bytes(&self) -> usize {
        MAX_SPLITS * self.heads.query * state_len(self.heads.dim) * size_of::<Vector>()
    }

    fn batch(&self) -> usize {
        (BATCH_BYTES / self.token_bytes()).clamp(1, self.tokens)
    }

    /// Leaves in `states` what each head of a group makes of one split.
    fn attend_split(&self, cache: &Cache<'_>, token: usize, kv_head: usize, split: usize, states: &mut [Vector]) {
        let (pages, Heads { query, kv, dim }) = (cache.pages(token), self.heads);
        let (splits, group) = (splits(pages.len()), self.heads.group());
        if split >= splits {
            return;
        }
        let own = pages.len() * split / splits..pages.len() * (split + 1) / splits;
        if !pages[own.clone()].iter().all(|&page| cache.page_table.holds(page)) {
            return states.fill([f32::NAN; LANES]);
        }
        states.fill([0.0; LANES]);
        states.chunks_exact_mut(state_len(self.heads.dim)).for_each(|state| state[state.len() - 1][0] = f32::MIN);
        let queries = &cache.queries[(token * query + kv_head * group) * dim..][..group * dim];
        let start = |index: usize| (pages[index] as usize * kv + kv_head) * PAGE_TOKENS * dim;
        let seen = |index: usize| PAGE_TOKENS.min(cache.positions[token] as usize - index * PAGE_TOKENS + 1);
        prefetch_range(cache.keys[start(own.start)..].as_ptr().addr(), seen(own.start) * dim * size_of::<f16>());
        for index in own {
            let next = if index + 1 < pages.len() { start(index + 1) } else { start(0) + PAGE_TOKENS * dim };
            let page = Page {
                keys: &cache.keys[start(index)..][..PAGE_TOKENS * dim],
                values: &cache.values[start(index)..][..PAGE_TOKENS * dim],
                len: seen(index),
                dim,
                next_keys: cache.keys.as_ptr().wrapping_add(next),
            };
            let passes =
                queries.chunks(PASS_HEADS * dim).zip(states.chunks_mut(PASS_HEADS * state_len(self.heads.dim)));
            for (queries, states) in passes {
                page::attend(self.simd, self.scale, &page, queries, states);
            }
        }
    }

    /// Merges the splits of one head, whose states are `stride` apart.
    #[inline(always)]
    fn merge(&self, states: &[Vector], stride: usize, splits: usize, output: &mut [f32]) {
        let (simd, last) = (self.simd, state_len(self.heads.dim) - 1);
        let top = (0..splits).map(|split| states[split * stride + last][0]).fold(f32::MIN, f32::max);
        let mut factors = [0.0; MAX_SPLITS];
        for (split, factor) in factors[..splits].iter_mut().enumerate() {
            *factor = states[split * stride + last][0] - top;
        }
        for factors in factors[..splits.next_multiple_of(LANES)].as_chunks_mut().0 {
            *factors = simd.lanes(simd.exp(simd.load(factors)));
        }
        let total: f32 = (0..splits).map(|split| factors[split] * states[split * stride + last][1]).sum();
        for (index, output) in output.chunks_mut(LANES).enumerate() {
            let mut sum = simd.splat(0.0);
            for (split, &factor) in factors[..splits].iter().enumerate() {
                sum = simd.mul_add(simd.load(&states[split * stride + index]), simd.splat(factor), sum);
            }
            simd.store(simd.div(sum, simd.splat(total)), output);
        }
    }
}

impl<S: Simd> Routine for Attend<S> {
    fn description(&self) -> String {
        let together = self.heads.group().min(PASS_HEADS);
        format!("online softmax, {together} query heads a pass, in up to {MAX_SPLITS} splits along the keys")
    }

    fn scratch_bytes(&self) -> usize {
        scratch_bytes(self.batch() * self.token_bytes())
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let (simd, Heads { query, kv, dim }) = (self.simd, self.heads);
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let keys = views.read(Role::Keys);
        let cache = Cache {
            queries: views.read(Role::Input),
            keys,
            values: views.read(Role::Values),
            positions: views.read(Role::Positions),
            page_table: PageTable::new(views, self.tokens, 1, keys.len() / self.heads.page_elements()),
        };
        let (states, output) = (views.scratch::<Vector>(), views.write::<f32>(Role::Output));
        let (group, state_len) = (self.heads.group(), state_len(self.heads.dim));
        let item_len = group * state_len;
        for first in (0..self.tokens).step_by(self.batch()) {
            let tokens = first..self.tokens.min(first + self.batch());
            let most_pages = tokens.clone().map(|token| cache.pages(token).len()).fold(1, usize::max);
            let most_splits = splits(most_pages);
            let item_bytes = most_pages / most_splits * 2 * PAGE_TOKENS * dim * size_of::<f16>();
            let queries = bytemuck::cast_slice(cache.queries);
            pool.split_reading(queries, tokens.len() * kv * most_splits, item_bytes, move |items| {
                for item in items {
                    // SAFETY: only this thread has this item.
                    let states = unsafe { states.part_mut(item * item_len, item_len) };
                    let (pair, split) = (item / most_splits, item % most_splits);
                    self.attend_split(&cache, first + pair / kv, pair % kv, split, states);
                }
            });
            // SAFETY: nothing writes the workspace until the next batch.
            let states = unsafe { states.part(0, states.len()) };
            pool.split(tokens.len() * query, most_splits * state_len * size_of::<Vector>(), |heads| {
                for head in heads {
                    let token = first + head / query;
                    let states = &states[head / group * most_splits * item_len + head % group * state_len..];
                    // SAFETY: only this thread has this head of this token.
                    let output = unsafe { output.part_mut((first * query + head) * dim, dim) };
                    match splits(cache.pages(token).len()) {
                        0 => output.fill(if cache.positions[token] == NO_POSITION { 0.0 } else { f32::NAN }),
                        splits => simd.vectorize(
                            #[inline(always)]
                            || self.merge(states, item_len, splits, output),
                        ),
                    }
                }
            });
        }
    }
}
