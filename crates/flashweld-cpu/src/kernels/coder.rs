//! One head's part of a page to TurboQuant, as [`flashweld_core::turbo`] defines it, and back.

use std::array::from_fn;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use flashweld_core::{
    kv::Side,
    op::MAX_HEAD_DIM,
    turbo::{Anchor, Codebook, to_f16},
};
use half::f16;

use super::{
    coded::{Layout, Levels},
    page::Vector,
    transform::transform_row,
};
use crate::simd::{LANES, Reduction, Simd};

type Row = [Vector; MAX_HEAD_DIM / LANES];
type Halves = [f16; LANES];

/// Converts the parts of one side.
pub(super) struct Coder<S> {
    simd: S,
    levels: Levels,
    layout: Layout,
    /// For each bit of a table's code, from the highest: the threshold that decides it, by the bits above it.
    search: [Vector; 4],
}

impl<S: Simd> Coder<S> {
    pub fn new(simd: S, book: &'static Codebook, side: Side, dim: usize) -> Self {
        let threshold = |known: usize, above: usize| {
            let first_with_bit = ((2 * (above % (1 << known)) + 1) << book.bits) >> (known + 1);
            book.thresholds()[first_with_bit.saturating_sub(1)]
        };
        let search = from_fn(|known| from_fn(|above| threshold(known, above)));
        Self { simd, levels: Levels::new(book), layout: Layout { bits: book.bits, side, dim }, search }
    }

    /// The first `unaveraged` rows have no share in the mean.
    pub fn encode(&self, rows: &[Halves], unaveraged: usize, part: &mut [u8]) {
        let (simd, layout, vectors) = (self.simd, self.layout, self.layout.dim / LANES);
        simd.vectorize(
            #[inline(always)]
            || {
                if layout.side == Side::Keys {
                    self.average(&rows[unaveraged * vectors..], cast_slice_mut(&mut part[layout.mean()]));
                }
                let (mean, mut coded) = (self.mean(part), [Row::default(); LANES]);
                for (block, rows) in rows.chunks_exact(LANES * vectors).enumerate() {
                    for (token, halves) in rows.chunks_exact(vectors).enumerate() {
                        let row = &mut coded[token][..vectors];
                        for (vector, &halves) in row.iter_mut().zip(halves) {
                            *vector = simd.lanes(simd.widen_f16(halves));
                        }
                        transform_row(simd, row.as_flattened_mut(), false);
                        for (vector, mean) in row.iter_mut().zip(&mean) {
                            *vector = simd.lanes(simd.sub(simd.load(vector), simd.load(mean)));
                        }
                        cast_slice_mut(&mut part[layout.scales()])[block * LANES + token] = match layout.bits {
                            3 => self.encode_row::<3>(row),
                            4 => self.encode_row::<4>(row),
                            _ => self.encode_row::<0>(row),
                        };
                    }
                    for vector in 0..vectors {
                        layout.pack(simd, part, [block, vector], from_fn(|token| cast(coded[token][vector])));
                    }
                }
            },
        );
    }

    pub fn decode(&self, part: &[u8], rows: &mut [Halves]) {
        let (simd, layout, vectors) = (self.simd, self.layout, self.layout.dim / LANES);
        let scales: &[Halves] = cast_slice(&part[layout.scales()]);
        simd.vectorize(
            #[inline(always)]
            || {
                let (mean, mut decoded) = (self.mean(part), [Row::default(); LANES]);
                for (block, rows) in rows.chunks_exact_mut(LANES * vectors).enumerate() {
                    let steps = simd.lanes(simd.mul(simd.widen_f16(scales[block]), simd.splat(self.levels.book.unit)));
                    for vector in 0..vectors {
                        let levels = layout.unpack(simd, simd.load(&self.levels.table), part, [block, vector]);
                        for token in 0..LANES {
                            let elements =
                                simd.mul_add(levels[token], simd.splat(steps[token]), simd.load(&mean[vector]));
                            decoded[token][vector] = simd.lanes(elements);
                        }
                    }
                    for (halves, row) in rows.chunks_exact_mut(vectors).zip(&mut decoded) {
                        transform_row(simd, row[..vectors].as_flattened_mut(), true);
                        for (halves, vector) in halves.iter_mut().zip(&*row) {
                            *halves = self.narrow(simd.load(vector));
                        }
                    }
                }
            },
        );
    }

    /// [`Codebook::encode`], which leaves the bits of each code in its element's place. A grid has no `TABLE_BITS`.
    #[inline(always)]
    fn encode_row<const TABLE_BITS: usize>(&self, row: &mut [Vector]) -> f16 {
        let (simd, book, zero) = (self.simd, self.levels.book, self.simd.splat(0.0));
        let (mut squares, mut largest) = (zero, zero);
        for x in row.iter().map(|vector| simd.load(vector)) {
            (squares, largest) = (simd.mul_add(x, x, squares), simd.max(simd.max(x, simd.sub(zero, x)), largest));
        }
        let square = simd.sum(squares);
        let anchor = match book.anchor() {
            Anchor::Rms => (square / self.layout.dim as f32).sqrt(),
            Anchor::Largest => simd.largest(largest) * book.unit,
        };
        let inverse = |trial: usize| (book.trials()[trial] * anchor.max(Codebook::LEAST_ANCHOR)).recip();
        // Each trial's dot product with the row, and with itself.
        let mut sums = [zero; LANES];
        for trial in 0..book.trials().len() {
            let (inverse, mut dots, mut energies) = (simd.splat(inverse(trial)), zero, zero);
            for x in row.iter().map(|vector| simd.load(vector)) {
                let (_, levels) = self.nearest::<TABLE_BITS>(simd.mul(x, inverse));
                (dots, energies) = (simd.mul_add(x, levels, dots), simd.mul_add(levels, levels, energies));
            }
            (sums[2 * trial], sums[2 * trial + 1]) = (dots, energies);
        }
        let sums = simd.lanes(simd.reduce_each(Reduction::Sum, sums));
        let (mut best, mut best_fit) = (0, -1.0);
        for (trial, [dot, energy]) in sums.as_chunks().0[..book.trials().len()].iter().enumerate() {
            let fit = dot * dot / energy;
            (best, best_fit) = if fit > best_fit { (trial, fit) } else { (best, best_fit) };
        }
        for vector in row {
            *vector = cast(self.nearest::<TABLE_BITS>(simd.mul(simd.load(vector), simd.splat(inverse(best)))).0);
        }
        to_f16((square / sums[2 * best + 1]).sqrt() / book.unit)
    }

    /// The nearest codes, and their levels less the zero. `y` is in scales for a table, and in steps for a grid.
    #[inline(always)]
    fn nearest<const TABLE_BITS: usize>(&self, y: S::Floats) -> (S::Ints, S::Floats) {
        let (simd, zero) = (self.simd, self.simd.splat(self.levels.book.zero));
        if TABLE_BITS == 0 {
            let codes = simd.round(simd.min(simd.max(simd.add(y, zero), simd.splat(0.0)), simd.add(zero, zero)));
            return (codes, simd.sub(simd.to_floats(codes), zero));
        }
        let mut codes = simd.splat_int(0);
        for thresholds in &self.search[..TABLE_BITS] {
            let margin = simd.sub(simd.permute(3, simd.load(thresholds), codes), y);
            codes = simd.or(simd.add_ints(codes, codes), simd.shift_right(cast(margin), 31));
        }
        (codes, simd.permute(TABLE_BITS, simd.load(&self.levels.table), codes))
    }

    /// The transformed mean of some rows.
    #[inline(always)]
    fn average(&self, rows: &[Halves], mean: &mut [Halves]) {
        let (simd, mut sums) = (self.simd, Row::default());
        for row in rows.chunks_exact(mean.len()) {
            for (sum, &halves) in sums.iter_mut().zip(row) {
                *sum = simd.lanes(simd.add(simd.load(sum), simd.widen_f16(halves)));
            }
        }
        transform_row(simd, sums[..mean.len()].as_flattened_mut(), false);
        let count = simd.splat((rows.len() / mean.len()) as f32);
        for (mean, sum) in mean.iter_mut().zip(&sums) {
            *mean = self.narrow(simd.div(simd.load(sum), count));
        }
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

    /// [`to_f16`] of each lane.
    #[inline(always)]
    fn narrow(&self, vector: S::Floats) -> Halves {
        let (simd, limit) = (self.simd, f16::MAX.to_f32_const());
        simd.narrow_f16(simd.min(simd.splat(limit), simd.max(simd.splat(-limit), vector)))
    }
}

#[cfg(test)]
mod tests {
    use flashweld_core::{kv::KvCode, op::PAGE_TOKENS, sampling::mix, turbo::transform};

    use super::*;

    crate::simd::tests::on_each_set!(matches_the_definition);

    /// What the plain definitions make of a row of values.
    fn defined(book: &Codebook, row: &[f16]) -> Vec<f32> {
        let (mut row, mut codes) = (Vec::from_iter(row.iter().map(|x| x.to_f32())), vec![0; row.len()]);
        transform(&mut row, false);
        let scale = book.encode(&row, &mut codes).to_f32();
        row = codes.into_iter().map(|code| scale * book.value(code)).collect();
        transform(&mut row, true);
        row
    }

    fn matches_the_definition<S: Simd>(simd: S) {
        for (code, book) in KvCode::ALL.into_iter().filter_map(|code| Some((code, Codebook::of(code)?))) {
            for dim in [80, 128] {
                let noise = |at: usize| f16::from_f32(mix(at as u32) as i32 as f32 / i32::MAX as f32);
                let rows = Vec::from_iter((0..PAGE_TOKENS * dim).map(noise));
                let (mut part, mut decoded) = (vec![u16::MAX; code.part_bytes(Side::Values, dim) / 2], rows.clone());
                let coder = Coder::new(simd, book, Side::Values, dim);
                coder.encode(cast_slice(&rows), 0, cast_slice_mut(&mut part));
                coder.decode(cast_slice(&part), cast_slice_mut(&mut decoded));
                let agrees = |(row, decoded): &(&[f16], &[f16])| {
                    defined(book, row).iter().zip(*decoded).all(|(x, y)| (x - y.to_f32()).abs() < 1e-3)
                };
                // Rounding may decide between two trials that fit almost equally well.
                let agreeing = rows.chunks(dim).zip(decoded.chunks(dim)).filter(agrees).count();
                assert!(agreeing >= PAGE_TOKENS * 7 / 8, "{code} × {dim}: {agreeing} rows agree");
            }
        }
    }
}
