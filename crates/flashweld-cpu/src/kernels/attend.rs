//! Decode attention over the paged f16 cache.
//!
//! An item is one token, one KV head and one *split* of the token's pages. It takes a page at a time, with online
//! softmax: up to four query heads share each key and value that is widened, and the rest of a larger group finds the
//! page in cache. A second step merges the splits in order. They depend on the token's length alone, so its bits do
//! not depend on the threads or on the other tokens.

use std::ops::Range;

use flashweld_core::{
    op::{Heads, NO_POSITION, PAGE_TOKENS},
    operand::{Operands, Role},
};
use half::f16;

use super::{
    Routine,
    operands::{PageTable, Views, scratch_bytes},
    with_count,
};
use crate::{
    memory::LINE,
    pool::Pool,
    simd::{LANES, Simd, prefetch},
};

const MAX_SPLITS: usize = 32;
/// The workspace of the tokens that are attended together.
const BATCH_BYTES: usize = 4 << 20;
/// The query heads that share one pass over a page.
const PASS_HEADS: usize = 4;

type Vector = [f32; LANES];
/// A score, and then a weight, for each slot of a page.
type Scores = [Vector; PAGE_TOKENS / LANES];

pub(super) struct Attend<S> {
    pub simd: S,
    pub tokens: usize,
    pub heads: Heads,
    pub scale: f32,
}

/// What the items of a run read.
struct Cache<'a> {
    queries: &'a [f32],
    keys: &'a [f16],
    values: &'a [f16],
    positions: &'a [u32],
    page_table: PageTable<'a>,
}

/// One KV head's part of a page.
struct Page<'a> {
    keys: &'a [f16],
    values: &'a [f16],
    /// The slots that the token sees.
    len: usize,
    dim: usize,
    /// The keys that will be read next, to prefetch.
    next_keys: *const f16,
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
    /// A head's state in a split: its weighted sum of values, then a vector with its top score and its total weight.
    fn state_len(&self) -> usize {
        self.heads.dim.div_ceil(LANES) + 1
    }

    fn token_bytes(&self) -> usize {
        MAX_SPLITS * self.heads.query * self.state_len() * size_of::<Vector>()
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
        states.chunks_exact_mut(self.state_len()).for_each(|state| state[state.len() - 1][0] = f32::MIN);
        let queries = &cache.queries[(token * query + kv_head * group) * dim..][..group * dim];
        let start = |index: usize| (pages[index] as usize * kv + kv_head) * PAGE_TOKENS * dim;
        for index in own {
            let page = Page {
                keys: &cache.keys[start(index)..][..PAGE_TOKENS * dim],
                values: &cache.values[start(index)..][..PAGE_TOKENS * dim],
                len: PAGE_TOKENS.min(cache.positions[token] as usize - index * PAGE_TOKENS + 1),
                dim,
                next_keys: cache.keys.as_ptr().wrapping_add(start((index + 1).min(pages.len() - 1))),
            };
            let passes = queries.chunks(PASS_HEADS * dim).zip(states.chunks_mut(PASS_HEADS * self.state_len()));
            for (queries, states) in passes {
                with_count!(queries.len() / dim, attend_page::<S>(self.simd, self.scale, &page, queries, states));
            }
        }
    }

    /// Merges the splits of one head, whose states are `stride` apart.
    #[inline(always)]
    fn merge(&self, states: &[Vector], stride: usize, splits: usize, output: &mut [f32]) {
        let (simd, last) = (self.simd, self.state_len() - 1);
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

/// Takes one page into the states of `HEADS` heads.
#[inline(never)]
fn attend_page<S: Simd, const HEADS: usize>(
    simd: S,
    scale: f32,
    page: &Page<'_>,
    queries: &[f32],
    states: &mut [Vector],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let state_len = states.len() / HEADS;
            let mut scores = score::<S, HEADS>(simd, scale, page, queries);
            let mut decays = [simd.splat(0.0); HEADS];
            for head in 0..HEADS {
                let totals = &mut states[(head + 1) * state_len - 1];
                decays[head] = weigh(simd, &mut scores[head], page.len, totals);
            }
            let mut at = 0;
            while at < page.dim {
                let columns = at..page.dim;
                at += match columns.len() {
                    32.. => accumulate::<S, HEADS, 2, LANES>(simd, page, columns, &scores, &decays, states),
                    16.. => accumulate::<S, HEADS, 1, LANES>(simd, page, columns, &scores, &decays, states),
                    _ => accumulate::<S, HEADS, 1, 8>(simd, page, columns, &scores, &decays, states),
                };
            }
        },
    );
}

/// `WIDTH` elements from `at` on, and then zeros.
#[inline(always)]
fn lanes_at<T: Copy + Default, const WIDTH: usize>(elements: &[T], at: usize) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    lanes[..WIDTH].copy_from_slice(&elements[at..at + WIDTH]);
    lanes
}

/// Scores 16 keys at a time, two by two, and sums their lanes in one tree. The values are fetched meanwhile.
#[inline(always)]
fn score<S: Simd, const HEADS: usize>(simd: S, scale: f32, page: &Page<'_>, queries: &[f32]) -> [Scores; HEADS] {
    let dim = page.dim;
    let mut scores = [[[0.0; LANES]; PAGE_TOKENS / LANES]; HEADS];
    for block in 0..page.len.div_ceil(LANES) {
        let mut trees = [[simd.splat(0.0); LANES / 2]; HEADS];
        for pair in 0..LANES / 2 {
            let first = (block * LANES + 2 * pair) * dim;
            let keys = page.keys[first..][..2 * dim].split_at(dim);
            let mut sums = [[simd.splat(0.0); 2]; HEADS];
            for at in (0..dim / LANES).map(|vector| vector * LANES) {
                prefetch(page.values.as_ptr().wrapping_add(first + 2 * at));
                multiply_keys::<S, HEADS, LANES>(simd, keys, queries, at, &mut sums);
            }
            if !dim.is_multiple_of(LANES) {
                multiply_keys::<S, HEADS, 8>(simd, keys, queries, dim - 8, &mut sums);
            }
            for head in 0..HEADS {
                trees[head][pair] = simd.add_pairs(sums[head][0], sums[head][1]);
            }
        }
        for (tree, scores) in trees.iter_mut().zip(&mut scores) {
            for width in [4, 2, 1] {
                for node in 0..width {
                    tree[node] = simd.add_pairs(tree[2 * node], tree[2 * node + 1]);
                }
            }
            scores[block] = simd.lanes(simd.mul(tree[0], simd.splat(scale)));
        }
    }
    scores
}

#[inline(always)]
fn multiply_keys<S: Simd, const HEADS: usize, const WIDTH: usize>(
    simd: S,
    (first, second): (&[f16], &[f16]),
    queries: &[f32],
    at: usize,
    sums: &mut [[S::Floats; 2]; HEADS],
) {
    let keys = [simd.widen_f16(lanes_at::<_, WIDTH>(first, at)), simd.widen_f16(lanes_at::<_, WIDTH>(second, at))];
    for (head, sums) in sums.iter_mut().enumerate() {
        let query = simd.load(&lanes_at::<_, WIDTH>(queries, head * first.len() + at));
        *sums = [simd.mul_add(keys[0], query, sums[0]), simd.mul_add(keys[1], query, sums[1])];
    }
}

/// Turns the first `len` scores into weights, updates the top score and total weight, and returns the factor by which
/// earlier weights shrink.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut Scores, len: usize, totals: &mut Vector) -> S::Floats {
    // Unused slots may hold anything.
    scores.as_flattened_mut()[len..len.next_multiple_of(LANES)].fill(f32::NEG_INFINITY);
    let scores = &mut scores[..len.div_ceil(LANES)];
    let mut tops = simd.splat(totals[0]);
    for scores in &*scores {
        tops = simd.max(simd.load(scores), tops);
    }
    let (top, mut sums) = (simd.largest(tops), simd.splat(0.0));
    for scores in scores {
        let weights = simd.exp(simd.sub(simd.load(scores), simd.splat(top)));
        (*scores, sums) = (simd.lanes(weights), simd.add(sums, weights));
    }
    let decay = simd.exp(simd.splat(totals[0] - top));
    (totals[0], totals[1]) = (top, totals[1] * simd.lanes(decay)[0] + simd.sum(sums));
    decay
}

/// Adds the weighted values to `VECTORS` vectors of each state from the start of `columns`, and returns how many
/// columns that was. The next keys are fetched meanwhile.
#[inline(always)]
fn accumulate<S: Simd, const HEADS: usize, const VECTORS: usize, const WIDTH: usize>(
    simd: S,
    page: &Page<'_>,
    columns: Range<usize>,
    weights: &[Scores; HEADS],
    decays: &[S::Floats; HEADS],
    states: &mut [Vector],
) -> usize {
    let mut sums = [[simd.splat(0.0); VECTORS]; HEADS];
    let ahead = page.next_keys.wrapping_add(columns.start * PAGE_TOKENS);
    for slot in 0..page.len.min(PAGE_TOKENS) {
        prefetch(ahead.wrapping_byte_add(slot * LINE * VECTORS / 2));
        let row = &page.values[slot * page.dim + columns.start..][..VECTORS * WIDTH];
        for vector in 0..VECTORS {
            let values = simd.widen_f16(lanes_at::<_, WIDTH>(row, vector * WIDTH));
            for head in 0..HEADS {
                let weight = simd.splat(weights[head].as_flattened()[slot]);
                sums[head][vector] = simd.mul_add(values, weight, sums[head][vector]);
            }
        }
    }
    let state_len = states.len() / HEADS;
    for head in 0..HEADS {
        for vector in 0..VECTORS {
            let state = &mut states[head * state_len + columns.start / LANES + vector];
            *state = simd.lanes(simd.mul_add(simd.load(state), decays[head], sums[head][vector]));
        }
    }
    VECTORS * WIDTH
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
            page_table: PageTable::new(views, self.tokens, keys.len() / self.heads.page_elements()),
        };
        let (states, output) = (views.scratch::<Vector>(), views.write::<f32>(Role::Output));
        let (group, state_len) = (self.heads.group(), self.state_len());
        let item_len = group * state_len;
        for first in (0..self.tokens).step_by(self.batch()) {
            let tokens = first..self.tokens.min(first + self.batch());
            let most_pages = tokens.clone().map(|token| cache.pages(token).len()).fold(1, usize::max);
            let most_splits = splits(most_pages);
            let item_bytes = most_pages / most_splits * 2 * PAGE_TOKENS * dim * size_of::<f16>();
            pool.split(tokens.len() * kv * most_splits, item_bytes, |items| {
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
