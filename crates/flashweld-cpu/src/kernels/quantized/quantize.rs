//! Floats to a quantized tensor.
//!
//! The means take one read of the input, scales that several rows share take another, and the codes a last. Sums are
//! taken over fixed runs of tokens and then added in order, so no bit depends on the threads.

use std::marker::PhantomData;

use bytemuck::cast;
use flashweld_core::{
    attention::{
        Strides,
        quantized::{CENTRED_STEP, Granularity, Precision, Strategy},
    },
    op::MAX_HEAD_DIM,
    operand::{Operands, QuantizedPart, Role},
    turbo,
};

use super::{Layout, Place, Routine, Stored, Vector, Views};
use crate::{
    kernels::operands::{Target, scratch_bytes},
    pool::Pool,
    simd::{LANES, Simd},
};

/// A scale is at least this much of the largest magnitude, so that a zero point keeps a fraction.
const FINEST_STEP: f32 = 1.0 / (1 << 20) as f32;

pub(super) struct Quantize<S, T> {
    pub simd: S,
    pub layout: Layout,
    pub strides: Strides,
    pub element: PhantomData<T>,
}

/// The least and the greatest of some elements. Both are NaN if any element is not finite.
type Bounds = [f32; 2];

/// The scale and the zero point of elements within these bounds.
#[inline(always)]
fn fit(strategy: Strategy, [least, greatest]: Bounds) -> [f32; 2] {
    let (largest, magnitude) = (strategy.precision.largest() as f32, greatest.max(-least));
    let levels = f64::from(2.0 * largest + 1.0);
    let scale = if strategy.symmetric {
        magnitude / largest
    } else {
        ((f64::from(greatest) - f64::from(least)) / levels) as f32
    };
    let floor = (magnitude * FINEST_STEP).max(f32::MIN_POSITIVE);
    let scale = if scale < floor { floor } else { scale };
    [scale, if strategy.symmetric { 0.0 } else { -largest - 1.0 - least / scale }]
}

/// The scales and the zero points, to be written.
#[derive(Clone, Copy)]
struct Grids<'a>([Target<'a, f32>; 2]);

impl Grids<'_> {
    /// # Safety
    /// No other thread uses this index.
    #[inline(always)]
    unsafe fn set(self, index: usize, grid: [f32; 2]) {
        for (target, value) in self.0.into_iter().zip(grid).filter(|(target, _)| target.len() > 0) {
            // SAFETY: the caller has the index to itself.
            unsafe { target.set(index, value) };
        }
    }

    /// # Safety
    /// No thread writes this index.
    #[inline(always)]
    unsafe fn get(self, index: usize) -> [f32; 2] {
        // SAFETY: the caller rules out writes.
        self.0.map(|target| if target.len() > 0 { unsafe { target.part(index, 1)[0] } } else { 0.0 })
    }
}

impl<S: Simd, T: Stored> Quantize<S, T> {
    /// The runs of [`CENTRED_STEP`] tokens of one head that are summed, or none without means.
    fn runs(&self) -> usize {
        let (extent, strategy) = (self.layout.0.extent, self.layout.0.strategy);
        strategy.centring.map_or(0, |_| extent.batch * extent.tokens.div_ceil(CENTRED_STEP) * extent.heads)
    }

    fn shares_scales(&self) -> bool {
        self.layout.0.strategy.granularity != Granularity::Row
    }

    #[inline(always)]
    fn input_row<'a>(&self, input: &'a [T], place: Place) -> &'a [[T; LANES]] {
        input[place.start(self.strides)..][..self.layout.0.extent.dim].as_chunks().0
    }

    /// The mean of the rotated rows is the rotated mean, so each block is rotated once.
    ///
    /// # Safety
    /// Nothing else uses `sums` or `means`.
    unsafe fn find_means(&self, input: &[T], each: usize, [sums, means]: [Target<'_, Vector>; 2], pool: &mut Pool) {
        let Self { simd, layout, .. } = *self;
        let (vectors, heads) = (layout.vectors(), layout.0.extent.heads);
        pool.split(self.runs() / heads, CENTRED_STEP * layout.token_bytes(), |runs| {
            simd.vectorize(
                #[inline(always)]
                || {
                    for run in runs {
                        let (first, tokens) = layout.members(run * heads, CENTRED_STEP);
                        // SAFETY: only this thread has this run.
                        let sums = unsafe { sums.part_mut(run * heads * vectors, heads * vectors) };
                        sums.fill([0.0; LANES]);
                        for token in first.token..first.token + tokens {
                            for (head, sums) in sums.chunks_exact_mut(vectors).enumerate() {
                                let row = self.input_row(input, Place { token, head, ..first });
                                for (sum, &elements) in sums.iter_mut().zip(row) {
                                    *sum = simd.lanes(simd.add(simd.load(sum), T::widen(simd, elements)));
                                }
                            }
                        }
                    }
                },
            );
        });
        // SAFETY: every sum is done.
        let sums = unsafe { sums.part(0, self.runs() * vectors) };
        let blocks = means.len() / vectors;
        pool.split(blocks, size_of_val(sums) / blocks, |blocks| {
            for block in blocks {
                let ((first, tokens), mut totals) = (layout.members(block, each), [0.0; MAX_HEAD_DIM]);
                for token in (first.token..first.token + tokens).step_by(CENTRED_STEP) {
                    let sums = &sums[layout.group(Place { token, ..first }, CENTRED_STEP) * vectors..][..vectors];
                    totals.iter_mut().zip(sums.as_flattened()).for_each(|(total, &sum)| *total += f64::from(sum));
                }
                // SAFETY: only this thread has this block.
                let mean = unsafe { means.part_mut(block * vectors, vectors) }.as_flattened_mut();
                mean.iter_mut().zip(totals).for_each(|(mean, total)| *mean = (total / tokens as f64) as f32);
                if layout.0.strategy.rotated {
                    turbo::transform(mean, false);
                }
            }
        });
    }

    /// Calls `visit` with each row, rotated and centred, and with its bounds.
    fn each_centred(
        &self,
        (input, means): (&[T], &[Vector]),
        pool: &mut Pool,
        visit: impl Fn(Place, &[Vector], Bounds) + Sync,
    ) {
        let Self { simd, layout, .. } = *self;
        layout.each_row(
            simd,
            pool,
            #[inline(always)]
            |place, row| {
                for (lanes, &elements) in row.iter_mut().zip(self.input_row(input, place)) {
                    *lanes = simd.lanes(T::widen(simd, elements));
                }
                if layout.0.strategy.rotated {
                    turbo::transform(row.as_flattened_mut(), false);
                }
                for (lanes, mean) in row.iter_mut().zip(layout.mean(means, place)) {
                    *lanes = simd.lanes(simd.sub(simd.load(lanes), simd.load(mean)));
                }
                visit(place, row, bounds(simd, row));
            },
        );
    }

    /// Writes the scales that several rows share, from the bounds of each row.
    ///
    /// # Safety
    /// Nothing else uses `grids`.
    unsafe fn share_scales(&self, bounds: &[Bounds], grids: Grids<'_>, pool: &mut Pool) {
        let (layout, shape) = (self.layout, self.layout.0);
        let join = |a: Bounds, b: &Bounds| {
            if a[0].is_nan() || b[0].is_nan() { [f32::NAN; 2] } else { [a[0].min(b[0]), a[1].max(b[1])] }
        };
        pool.split(shape.scales(), size_of_val(bounds) / shape.scales(), |groups| {
            for group in groups {
                let (first, step, rows) = match shape.strategy.granularity {
                    Granularity::Block(each) => {
                        let (first, tokens) = layout.members(group, each);
                        (layout.row(first), shape.extent.heads, tokens)
                    }
                    _ => (0, 1, bounds.len()),
                };
                let joined = bounds[first..].iter().step_by(step).take(rows).fold(bounds[first], join);
                // SAFETY: only this thread has this group.
                unsafe { grids.set(group, fit(shape.strategy, joined)) };
            }
        });
    }

    #[inline(always)]
    fn encode(&self, row: &[Vector], [scale, zero_point]: [f32; 2], codes: &mut [u8]) {
        let (simd, precision) = (self.simd, self.layout.0.strategy.precision);
        let [smallest, largest] = [-self.layout.bias() as f32, precision.largest() as f32];
        for (index, lanes) in row.iter().enumerate() {
            let exact = simd.add(simd.div(simd.load(lanes), simd.splat(scale)), simd.splat(zero_point));
            let bytes = simd.narrow(simd.round(simd.min(simd.max(exact, simd.splat(smallest)), simd.splat(largest))));
            match precision {
                Precision::Int8 => codes.as_chunks_mut::<LANES>().0[index] = cast(bytes),
                Precision::Int4 => {
                    let pairs: [u16; LANES / 2] = cast(bytes);
                    codes.as_chunks_mut().0[index] = pairs.map(|pair| (pair & 0x0F | pair >> 4 & 0xF0) as u8);
                }
            }
        }
    }
}

#[inline(always)]
fn bounds<S: Simd>(simd: S, row: &[Vector]) -> Bounds {
    let (zero, first) = (simd.splat(0.0), simd.load(&row[0]));
    let (mut least, mut greatest, mut spoilt) = (first, first, zero);
    for lanes in row {
        let lanes = simd.load(lanes);
        (least, greatest) = (simd.min(least, lanes), simd.max(greatest, lanes));
        spoilt = simd.mul_add(lanes, zero, spoilt);
    }
    let spoilt = simd.sum(spoilt);
    [spoilt - simd.largest(simd.sub(zero, least)), spoilt + simd.largest(greatest)]
}

impl<S: Simd, T: Stored> Routine for Quantize<S, T> {
    fn description(&self) -> String {
        let reads = 1 + usize::from(self.runs() > 0) + usize::from(self.shares_scales());
        format!("quantize, reads of the input: {reads}")
    }

    /// The sums, and later the bounds.
    fn scratch_bytes(&self) -> usize {
        let bounds = if self.shares_scales() { self.layout.0.rows() * size_of::<Bounds>() } else { 0 };
        scratch_bytes(bounds.max(self.runs() * self.layout.vectors() * size_of::<Vector>()))
    }

    unsafe fn run(&self, operands: &Operands, pool: &mut Pool) {
        let (layout, strategy) = (self.layout, self.layout.0.strategy);
        // SAFETY: the caller vouches for the operands.
        let views = unsafe { Views::new(operands) };
        let (input, role) = (views.read::<T>(Role::Input), |part| Role::Quantized(0, part));
        let (codes, means) = (views.write(role(QuantizedPart::Codes)), views.write(role(QuantizedPart::Means)));
        let grids = Grids([QuantizedPart::Scales, QuantizedPart::ZeroPoints].map(|part| views.write(role(part))));
        if let Some(each) = strategy.centring {
            // SAFETY: no other step is under way.
            unsafe { self.find_means(input, each, [views.scratch(), means], pool) };
        }
        // SAFETY: the means are done.
        let rows = (input, unsafe { means.part(0, means.len()) });
        if self.shares_scales() {
            let all = views.scratch::<Bounds>();
            // SAFETY: each row is visited once.
            self.each_centred(rows, pool, |place, _, bounds| unsafe { all.set(layout.row(place), bounds) });
            // SAFETY: the bounds are done, and no other step is under way.
            unsafe { self.share_scales(all.part(0, layout.0.rows()), grids, pool) };
        }
        self.each_centred(
            rows,
            pool,
            #[inline(always)]
            // SAFETY: each row is visited once, and a scale is written only if no other row has it.
            |place, row, bounds| unsafe {
                let grid = if self.shares_scales() {
                    grids.get(layout.scale(place))
                } else {
                    let grid = fit(strategy, bounds);
                    grids.set(layout.row(place), grid);
                    grid
                };
                self.encode(row, grid, codes.part_mut(layout.row(place) * layout.row_bytes(), layout.row_bytes()));
            },
        );
    }
}
