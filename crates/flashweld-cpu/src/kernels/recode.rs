//! Pages to TurboQuant and back, and its rotation on its own.
//!
//! An item is one side of one KV head, in the target pages whose numbers leave one remainder. So no two threads write
//! the same bytes, whatever the jobs are.

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};
use flashweld_core::{
    kv::{FIRST_TOKENS, JOB_WORDS, KvFormat, Recoding, Side},
    op::{Heads, MAX_HEAD_DIM, PAGE_TOKENS},
    operand::{Operands, POOLS, Role},
    turbo::{Codebook, transform},
};
use half::f16;

use super::{
    Routine,
    attention::Stored,
    coded::{Layout, Square},
    operands::{Target, Views},
    page::Vector,
};
use crate::{
    pool::Pool,
    simd::{LANES, Simd},
};

const MAX_VECTORS: usize = MAX_HEAD_DIM / LANES;

type Row = [Vector; MAX_VECTORS];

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
        let coder = Codebook::of(self.format.code(side)).map(|book| Coder {
            simd: self.simd,
            book,
            layout: Layout { bits: book.bits, side, dim },
        });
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

/// Converts the parts of one side.
#[derive(Clone, Copy)]
struct Coder<S> {
    simd: S,
    book: &'static Codebook,
    layout: Layout,
}

impl<S: Simd> Coder<S> {
    /// The first `unaveraged` rows have no share in the mean.
    fn encode(&self, rows: &[[f16; LANES]], unaveraged: usize, part: &mut [u8]) {
        let (Self { simd, book, layout }, vectors) = (*self, self.layout.dim / LANES);
        simd.vectorize(
            #[inline(always)]
            || {
                let mut row = Row::default();
                if layout.side == Side::Keys {
                    let share = simd.splat(((PAGE_TOKENS - unaveraged) as f32).recip());
                    for key in rows.chunks_exact(vectors).skip(unaveraged) {
                        for (sum, &halves) in row.iter_mut().zip(key) {
                            *sum = simd.lanes(simd.add(simd.load(sum), simd.widen_f16(halves)));
                        }
                    }
                    transform(row[..vectors].as_flattened_mut(), false);
                    for (mean, sum) in cast_slice_mut(&mut part[layout.mean()]).iter_mut().zip(&row) {
                        *mean = self.narrow(simd.mul(simd.load(sum), share));
                    }
                }
                let (mean, row) = (self.mean(part), &mut row[..vectors]);
                let mut codes = [[[0; LANES]; MAX_VECTORS]; LANES];
                for (block, rows) in rows.chunks_exact(LANES * vectors).enumerate() {
                    for (token, halves) in rows.chunks_exact(vectors).enumerate() {
                        for (vector, &halves) in row.iter_mut().zip(halves) {
                            *vector = simd.lanes(simd.widen_f16(halves));
                        }
                        transform(row.as_flattened_mut(), false);
                        for (vector, mean) in row.iter_mut().zip(&mean) {
                            *vector = simd.lanes(simd.sub(simd.load(vector), simd.load(mean)));
                        }
                        let scale = book.encode(row.as_flattened(), codes[token].as_flattened_mut());
                        cast_slice_mut(&mut part[layout.scales()])[block * LANES + token] = scale;
                    }
                    for vector in 0..vectors {
                        layout.pack(part, [block, vector], &from_fn(|token| codes[token][vector]));
                    }
                }
            },
        );
    }

    fn decode(&self, part: &[u8], rows: &mut [[f16; LANES]]) {
        let (Self { simd, book, layout }, vectors) = (*self, self.layout.dim / LANES);
        let scales: &[f16] = cast_slice(&part[layout.scales()]);
        simd.vectorize(
            #[inline(always)]
            || {
                let (mean, row) = (self.mean(part), &mut Row::default()[..vectors]);
                let squares = &mut [Square::default(); MAX_VECTORS][..vectors];
                for (block, rows) in rows.chunks_exact_mut(LANES * vectors).enumerate() {
                    for (vector, square) in squares.iter_mut().enumerate() {
                        *square = layout.unpack(part, [block, vector]);
                    }
                    for (token, halves) in rows.chunks_exact_mut(vectors).enumerate() {
                        let scale = simd.splat(scales[block * LANES + token].to_f32() * book.unit);
                        for ((vector, square), mean) in row.iter_mut().zip(&*squares).zip(&mean) {
                            let levels = simd.to_floats(simd.widen_u8(square[token].map(|code| book.level(code))));
                            let centred = simd.sub(levels, simd.splat(book.zero));
                            *vector = simd.lanes(simd.mul_add(centred, scale, simd.load(mean)));
                        }
                        transform(row.as_flattened_mut(), true);
                        for (halves, vector) in halves.iter_mut().zip(&*row) {
                            *halves = self.narrow(simd.load(vector));
                        }
                    }
                }
            },
        );
    }

    /// What a part's rows are coded about: zeros, for values.
    #[inline(always)]
    fn mean(&self, part: &[u8]) -> Row {
        let mut mean = Row::default();
        for (vector, &halves) in mean.iter_mut().zip(cast_slice(&part[self.layout.mean()])) {
            *vector = self.simd.lanes(self.simd.widen_f16(halves));
        }
        mean
    }

    /// Rounds each lane to the nearest finite f16.
    #[inline(always)]
    fn narrow(&self, vector: S::Floats) -> [f16; LANES] {
        let (simd, limit) = (self.simd, f16::MAX.to_f32_const());
        f16::narrow(simd.lanes(simd.min(simd.splat(limit), simd.max(simd.splat(-limit), vector))))
    }
}

pub(super) struct Transform<S> {
    pub simd: S,
    pub dim: usize,
    pub inverse: bool,
}

impl<S: Simd> Transform<S> {
    /// Transforms `input` into `output`, which is equally long.
    ///
    /// # Safety
    /// Nothing else uses `output` meanwhile.
    pub unsafe fn apply(&self, input: &[f32], output: Target<'_, f32>, pool: &mut Pool) {
        pool.split(input.len() / self.dim, 2 * self.dim * size_of::<f32>(), |rows| {
            for start in rows.map(|row| row * self.dim) {
                // SAFETY: only this thread has this row.
                let row = unsafe { output.part_mut(start, self.dim) };
                row.copy_from_slice(&input[start..][..self.dim]);
                transform_row(self.simd, row, self.inverse);
            }
        });
    }
}

/// [`transform`], with a set's instructions.
#[inline(never)]
pub(super) fn transform_row<S: Simd>(simd: S, row: &mut [f32], inverse: bool) {
    simd.vectorize(
        #[inline(always)]
        || transform(row, inverse),
    );
}

impl<S: Simd> Routine for Transform<S> {
    fn description(&self) -> String {
        "sign flips and a fast Walsh-Hadamard transform, a row an item".into()
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let views = Views::new(operands);
            self.apply(views.read(Role::Input), views.write(Role::Output), pool);
        }
    }
}
