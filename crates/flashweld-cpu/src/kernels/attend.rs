//! Decode attention over a paged cache.
//!
//! An item is one sequence, one KV head and one *split* of the sequence's pages. It takes a page at a time, with online
//! softmax. Its *rows* are the group's heads of each of the sequence's queries: up to four share each key and value
//! that is decoded, and the others find the page in cache. In a coded format the exact rows are one more split, which
//! comes first, so that all of a split's sums are transformed or none is.
//!
//! A second step merges the splits in order. They depend on the sequence's positions alone, so its bits do not depend
//! on the threads or on the other sequences.

use std::ops::Range;

use flashweld_core::{
    kv::MAX_QUERIES,
    op::{Heads, MAX_HEAD_DIM, NO_POSITION, PAGE_TOKENS},
    operand::{Operands, Role},
};

use super::{
    Routine,
    operands::{Views, scratch_bytes},
    page::{self, PASS_ROWS, Page, Scoring, Vector, state_len},
    paged::{Cache, Shape, Stretch},
    transform::{Transform, transform_row},
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

/// The most splits of the bulk of a sequence that has one query. More queries have fewer, down to the least.
const MAX_SPLITS: usize = 32;
const LEAST_MAX_SPLITS: usize = 8;
/// The workspace of the sequences that are attended together.
const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Attend<S> {
    pub simd: S,
    pub shape: Shape,
    pub scale: f32,
}

/// What the items of a batch read.
#[derive(Clone, Copy)]
struct Batch<'a> {
    cache: Cache<'a>,
    first_sequence: usize,
    /// The batch's queries as exact keys need them, and as the keys of the bulk do.
    queries: [&'a [f32]; 2],
}

impl<S: Simd> Attend<S> {
    fn max_splits(&self) -> usize {
        (MAX_SPLITS / self.shape.options.sequence_tokens).max(LEAST_MAX_SPLITS)
    }

    fn exact_splits(&self) -> usize {
        self.shape.options.format.is_coded().into()
    }

    /// The pages of a sequence's bulk, and their splits.
    #[inline(always)]
    fn bulk(&self, cache: &Cache<'_>, sequence: usize) -> (Range<usize>, usize) {
        let pages = cache.pages(sequence, Stretch::Bulk);
        (pages.clone(), pages.len().min(self.max_splits()))
    }

    /// The vectors of workspace that a sequence has for its transformed queries, and for its states.
    fn sequence_vectors(&self) -> [usize; 2] {
        let Shape { heads: Heads { query, dim, .. }, options, .. } = self.shape;
        let queries = if options.format.keys.is_coded() { dim / LANES } else { 0 };
        [queries, (self.exact_splits() + self.max_splits()) * state_len(dim)]
            .map(|len| options.sequence_tokens * query * len)
    }

    fn sequence_bytes(&self) -> usize {
        self.sequence_vectors().iter().sum::<usize>() * size_of::<Vector>()
    }

    fn sequences(&self) -> usize {
        self.shape.tokens / self.shape.options.sequence_tokens
    }

    fn batch(&self) -> usize {
        (BATCH_BYTES / self.sequence_bytes()).clamp(1, self.sequences())
    }

    /// Leaves in `states` what each row makes of one split.
    fn attend_split(&self, batch: &Batch<'_>, sequence: usize, kv_head: usize, split: usize, states: &mut [Vector]) {
        let ((bulk, splits), exact) = (self.bulk(&batch.cache, sequence), self.exact_splits());
        if split >= exact + splits {
            return;
        }
        states.fill([0.0; LANES]);
        states.chunks_exact_mut(state_len(self.shape.heads.dim)).for_each(|state| state[state.len() - 1][0] = f32::MIN);
        if let Some(split) = split.checked_sub(exact) {
            let [start, end] = [split, split + 1].map(|split| bulk.start + bulk.len() * split / splits);
            return self.attend_pages(batch, [sequence, kv_head], Stretch::Bulk, [start..end, bulk], states);
        }
        for stretch in [Stretch::First, Stretch::Open] {
            let pages = batch.cache.pages(sequence, stretch);
            self.attend_pages(batch, [sequence, kv_head], stretch, [pages.clone(), pages], states);
        }
    }

    /// Attends to `own` pages among `all` of a stretch. A row that needs a page which is missing becomes NaN.
    fn attend_pages(
        &self,
        batch: &Batch<'_>,
        [sequence, kv_head]: [usize; 2],
        stretch: Stretch,
        [own, all]: [Range<usize>; 2],
        states: &mut [Vector],
    ) {
        let (cache, Shape { heads, options, .. }) = (&batch.cache, &self.shape);
        let (group, token_len) = (self.shape.group, self.shape.group * state_len(heads.dim));
        let mut keys: [Range<usize>; MAX_QUERIES] = Default::default();
        keys.iter_mut()
            .zip(self.shape.tokens_of(sequence))
            .for_each(|(keys, token)| *keys = cache.keys(token, stretch));
        let first_head = self.shape.tokens_of(sequence - batch.first_sequence).start * heads.query + kv_head * group;
        let queries = &batch.queries[usize::from(stretch == Stretch::Bulk)][first_head * heads.dim..];
        let locate = |index, kv_head| cache.locate(sequence, stretch, index, kv_head);
        for index in own.clone() {
            let next = if index + 1 < all.end { locate(index + 1, kv_head) } else { locate(all.start, kv_head + 1) };
            let slot = |position: usize| position.saturating_sub(index * PAGE_TOKENS).min(PAGE_TOKENS);
            let slots = |keys: &Range<usize>| slot(keys.start)..slot(keys.end);
            let mut tokens = 0..0;
            for alike in keys[..options.sequence_tokens].chunk_by(|a, b| slots(a) == slots(b)) {
                tokens = tokens.end..tokens.end + alike.len();
                let (slots, states) = (slots(&alike[0]), &mut states[tokens.start * token_len..tokens.end * token_len]);
                match locate(index, kv_head) {
                    _ if slots.is_empty() => {}
                    None => states.fill([f32::NAN; LANES]),
                    Some(part) => {
                        let page = cache.page(stretch, part, next.unwrap_or(part), slots);
                        // 16-bit keys arrive sooner if they are asked for again.
                        if tokens.start == 0 && (index == own.start || cache.is_plain(stretch)) {
                            cache.fetch(stretch, &page);
                        }
                        self.attend_page(&page, &queries[tokens.start * heads.widths()[0]..], states);
                    }
                }
            }
        }
    }

    /// Takes a page into `states`, whose first row's query starts `queries`.
    fn attend_page(&self, page: &Page<'_>, queries: &[f32], states: &mut [Vector]) {
        let (Shape { heads, group, options, .. }, state_len) = (&self.shape, state_len(page.dim));
        let scoring = Scoring { scale: self.scale, soft_cap: options.soft_cap };
        let (mut token, mut head) = (0, 0);
        for states in states.chunks_mut(PASS_ROWS * state_len) {
            let (mut pass, mut rows): ([&[f32]; PASS_ROWS], _) = (Default::default(), 0);
            while rows * state_len < states.len() {
                (pass[rows], rows) = (&queries[(token * heads.query + head) * page.dim..][..page.dim], rows + 1);
                (token, head) = if head + 1 < *group { (token, head + 1) } else { (token + 1, 0) };
            }
            page::attend(self.simd, scoring, page, &pass[..rows], states);
        }
    }

    /// Merges the splits of one row, whose states are `stride` apart. A sink of -∞ is none.
    #[inline(always)]
    fn merge(&self, states: &[Vector], stride: usize, splits: usize, sink: f32, output: &mut [f32]) {
        let (simd, options, last) = (self.simd, &self.shape.options, state_len(output.len()) - 1);
        let mut factors = [0.0; (MAX_SPLITS + 2).next_multiple_of(LANES)];
        for (split, factor) in factors[..splits].iter_mut().enumerate() {
            *factor = states[split * stride + last][0];
        }
        factors[splits] = sink;
        let top = simd.splat(factors[..=splits].iter().copied().fold(f32::MIN, f32::max));
        for factors in factors[..(splits + 1).next_multiple_of(LANES)].as_chunks_mut().0 {
            *factors = simd.lanes(simd.exp(simd.sub(simd.load(factors), top)));
        }
        let weights = (0..splits).map(|split| factors[split] * states[split * stride + last][1]);
        let total = weights.sum::<f32>() + factors[splits];
        if !options.format.values.is_coded() {
            return self.blend(states, stride, &factors[..splits], total, output);
        }
        let exact = &mut [0.0; MAX_HEAD_DIM][..output.len()];
        self.blend(states, stride, &factors[..1], total, exact);
        self.blend(&states[stride..], stride, &factors[1..splits], total, output);
        transform_row(simd, if options.unfused { exact } else { output }, !options.unfused);
        output.iter_mut().zip(exact).for_each(|(output, exact)| *output += *exact);
    }

    /// The sum of some splits' weighted values, each times its factor, over `total`.
    #[inline(always)]
    fn blend(&self, states: &[Vector], stride: usize, factors: &[f32], total: f32, output: &mut [f32]) {
        let simd = self.simd;
        for (index, output) in output.chunks_mut(LANES).enumerate() {
            let mut sum = simd.splat(0.0);
            for (split, &factor) in factors.iter().enumerate() {
                sum = simd.mul_add(simd.load(&states[split * stride + index]), simd.splat(factor), sum);
            }
            simd.store(simd.div(sum, simd.splat(total)), output);
        }
    }

    /// Attends for as many sequences as the workspace holds.
    ///
    /// # Safety
    /// As for [`Routine::run`].
    unsafe fn run_batch(&self, views: Views<'_>, cache: Cache<'_>, sequences: Range<usize>, pool: &mut Pool) {
        let (simd, Shape { heads, options, .. }) = (self.simd, &self.shape);
        let (Heads { query, kv, dim }, each, first_sequence) = (*heads, options.sequence_tokens, sequences.start);
        let (first_head, head_count) = (first_sequence * each * query, sequences.len() * each * query);
        let given = &views.read::<f32>(Role::Input)[first_head * dim..][..head_count * dim];
        let mut queries = [given; 2];
        if options.format.keys.is_coded() {
            // SAFETY: the start of the workspace is these queries' alone, and nothing writes it once they are there.
            queries[usize::from(!options.unfused)] = unsafe {
                Transform { simd, dim, inverse: options.unfused }.apply(given, views.scratch(), pool);
                views.scratch().part(0, given.len())
            };
        }

        let (batch, scratch) = (Batch { cache, first_sequence, queries }, views.scratch::<Vector>());
        let (group, state_len, start) = (heads.group(), state_len(dim), sequences.len() * self.sequence_vectors()[0]);
        let most_pages =
            sequences.clone().map(|sequence| cache.pages(sequence, Stretch::Bulk).len()).fold(1, usize::max);
        let (most_splits, item_len) =
            (self.exact_splits() + most_pages.min(self.max_splits()), each * group * state_len);
        // Codes take about as long as 16-bit rows, though they are fewer bytes.
        let item_bytes = most_pages.div_ceil(most_splits) * each * 2 * PAGE_TOKENS * dim * size_of::<u16>();
        let items = sequences.len() * kv * most_splits;
        pool.split_reading(bytemuck::cast_slice(queries[1]), items, item_bytes, move |items| {
            for item in items {
                // SAFETY: only this thread has this item.
                let states = unsafe { scratch.part_mut(start + item * item_len, item_len) };
                let (pair, split) = (item / most_splits, item % most_splits);
                self.attend_split(&batch, first_sequence + pair / kv, pair % kv, split, states);
            }
        });

        // SAFETY: nothing writes the workspace until the next batch.
        let states = unsafe { scratch.part(start, items * item_len) };
        let (outputs, sinks) = (views.write::<f32>(Role::Output), views.read::<f32>(Role::Sinks));
        pool.split(head_count / group, group * most_splits * state_len * size_of::<Vector>(), |items| {
            for item in items {
                let (token, kv_head) = (first_sequence * each + item / kv, item % kv);
                // SAFETY: only this thread has this group of this token.
                let output = unsafe { outputs.part_mut((first_head + item * group) * dim, group * dim) };
                if !cache.sees_keys(token) {
                    output.fill(if cache.positions[token] == NO_POSITION { 0.0 } else { f32::NAN });
                    continue;
                }
                let pair = (token / each - first_sequence) * kv + kv_head;
                let states = &states[pair * most_splits * item_len + token % each * group * state_len..];
                let splits = self.exact_splits() + self.bulk(&cache, token / each).1;
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for (row, output) in output.chunks_mut(dim).enumerate() {
                            let sink = if options.sinks { sinks[kv_head * group + row] } else { f32::NEG_INFINITY };
                            self.merge(&states[row * state_len..], item_len, splits, sink, output);
                        }
                    },
                );
            }
        });
    }
}

impl<S: Simd> Routine for Attend<S> {
    fn description(&self) -> String {
        let Shape { heads, options, .. } = self.shape;
        let (together, splits) = (PASS_ROWS.min(heads.group() * options.sequence_tokens), self.max_splits());
        format!(
            "online softmax over {}, {together} query heads a pass, in up to {splits} splits along the keys",
            options.format
        )
    }

    fn scratch_bytes(&self) -> usize {
        scratch_bytes(self.batch() * self.sequence_bytes())
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (cache, sequences, batch) = (self.shape.cache(views), self.sequences(), self.batch());
        for first in (0..sequences).step_by(batch) {
            // SAFETY: the caller vouches for the operands.
            unsafe { self.run_batch(views, cache, first..sequences.min(first + batch), pool) };
        }
    }
}
