//! Pools of pages on the host and on a device, and the plans that move pages between them.

use std::ops::Range;

use flashweld::{
    Device, Heads, KvCode, KvFormat, NO_PAGE, PAGE_TOKENS, Plan, Recode, Recoding, Side, View, ViewMut, bf16, f16,
};
use flashweld_core::kv::JOB_WORDS;
use half::slice::HalfFloatSliceExt;

use super::Random;
use crate::{
    Failure, Guarded, Rig,
    reference::{Coder, PAGE_MARGIN, ROW_MARGIN, squared_distance},
};

/// NaN in both 16-bit types.
pub(crate) const UNUSED: u16 = u16::MAX;

/// A source page, a target page and a page of first tokens.
pub type Job = [u32; JOB_WORDS];

/// Which key or value is being made.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    /// Key or value.
    pub side: Side,
    /// Its position in its sequence.
    pub position: usize,
    /// Its head.
    pub kv_head: usize,
}

/// Fills in a key or a value.
pub trait Rows: Fn(&mut Random, Row, &mut [f32]) + Sync {}
impl<F: Fn(&mut Random, Row, &mut [f32]) + Sync> Rows for F {}

/// Independent elements of mean 0 and variance 1.
pub fn plain_rows(random: &mut Random, _: Row, elements: &mut [f32]) {
    elements.fill_with(|| random.bell());
}

/// Exact pools of keys and of values.
#[derive(Clone)]
pub struct HostPools {
    pub(crate) heads: Heads,
    pub(crate) format: KvFormat,
    /// The bits of each side's elements.
    pub(crate) sides: [Vec<u16>; 2],
}

/// Pools of keys and of values on a device, exact or coded.
pub struct DevicePools(pub(crate) [Guarded<u16>; 2]);

impl HostPools {
    /// A page for each range of positions. Slots past the range's end hold NaN.
    pub fn new(heads: Heads, format: KvFormat, pages: &[Range<usize>], random: &mut Random, rows: impl Rows) -> Self {
        let pool = |side| {
            let mut pool = vec![0; pages.len() * heads.page_elements()];
            random.fill_chunks(&mut pool, PAGE_TOKENS * heads.dim, |random, part, slots| {
                let mut floats = vec![0.0; heads.dim];
                slots.fill(UNUSED);
                for (position, slot) in pages[part / heads.kv].clone().zip(slots.chunks_mut(heads.dim)) {
                    rows(random, Row { side, position, kv_head: part % heads.kv }, &mut floats);
                    narrow(format.code(side), &floats, slot);
                }
            });
            pool
        };
        Self { heads, format: format.exact(), sides: Side::BOTH.map(pool) }
    }

    /// The pages of each pool.
    pub fn pages(&self) -> usize {
        self.sides[0].len() / self.heads.page_elements()
    }

    /// Pools of only these pages, in this order.
    pub fn select(&self, pages: &[u32]) -> Self {
        let len = self.heads.page_elements();
        let select = |pool: &Vec<u16>| {
            pages.iter().map(|&page| &pool[page as usize * len..][..len]).collect::<Vec<_>>().concat()
        };
        Self { sides: self.sides.each_ref().map(select), ..*self }
    }

    /// The bits of a row.
    pub(crate) fn bits(&self, page: usize, Row { side, position, kv_head }: Row) -> &[u16] {
        &self.sides[side as usize][slot(self.heads, page, kv_head, position)]
    }

    /// The elements of a row.
    pub(crate) fn floats(&self, page: usize, row: Row) -> Vec<f64> {
        let mut floats = vec![0.0; self.heads.dim];
        widen(self.format.code(row.side), self.bits(page, row), &mut floats);
        floats.into_iter().map(f64::from).collect()
    }

    /// Uploads them, behind `skipped_pages` pages that nothing uses.
    pub fn upload(&self, rig: &Rig, skipped_pages: usize) -> Result<DevicePools, Failure> {
        let upload = |side: usize| rig.upload_after(skipped_pages * self.heads.page_elements(), &self.sides[side]);
        Ok(DevicePools([upload(0)?, upload(1)?]))
    }

    /// What has become of the pools that [`HostPools::upload`] made.
    pub fn download(&self, rig: &Rig, pools: &DevicePools) -> Result<Self, Failure> {
        Ok(Self { sides: pools.download(rig)?, ..*self })
    }

    /// Checks that a page came back from `format` within the error of each side's code. The `first_tokens` must be exact.
    pub fn expect_round_trip(
        &self,
        rig: &Rig,
        decoded: &Self,
        format: KvFormat,
        page: usize,
        first_tokens: usize,
    ) -> Result<(), Failure> {
        for (side, code) in Side::BOTH.map(|side| (side, format.code(side))) {
            self.expect_exact(decoded, page, side, if code.is_coded() { first_tokens } else { PAGE_TOKENS })?;
            if !code.is_coded() {
                continue;
            }
            let (mut errors, mut limits) = (0.0, 0.0);
            for kv_head in 0..self.heads.kv {
                let rows = (first_tokens..PAGE_TOKENS).map(|position| Row { side, position, kv_head });
                let before: Vec<_> = rows.clone().map(|row| self.floats(page, row)).collect();
                for ((row, expected), before) in rows.zip(Coder::new(code).page_errors(side, &before)).zip(before) {
                    let error = squared_distance(before, decoded.floats(page, row));
                    rig.expect_at_most(&format!("the squared error of {row:?}"), error, ROW_MARGIN * expected)?;
                    (errors, limits) = (errors + error, limits + PAGE_MARGIN * expected);
                }
            }
            rig.expect_at_most(&format!("the squared error of all the {side:?}"), errors, limits)?;
        }
        Ok(())
    }

    /// Checks that the first `tokens` rows of a page have the same bits in `other`.
    pub(crate) fn expect_exact(&self, other: &Self, page: usize, side: Side, tokens: usize) -> Result<(), Failure> {
        let mut rows =
            (0..self.heads.kv).flat_map(|kv_head| (0..tokens).map(move |position| Row { side, position, kv_head }));
        let Some(row) = rows.find(|&row| self.bits(page, row) != other.bits(page, row)) else { return Ok(()) };
        let [before, after] = [self, other].map(|pools| pools.floats(page, row));
        Err(Failure::Mismatch(format!(
            "{row:?} must be exact: it starts {:?}, and did {:?}",
            &after[..4],
            &before[..4]
        )))
    }
}

impl DevicePools {
    /// Pools of 0xFF bytes, behind `skipped_pages` pages that nothing uses.
    pub fn unused(
        rig: &Rig,
        (heads, format): (Heads, KvFormat),
        pages: usize,
        skipped_pages: usize,
    ) -> Result<Self, Failure> {
        let pool = |side| {
            let len = format.page_bytes(side, heads) / size_of::<u16>();
            rig.upload_after(skipped_pages * len, &vec![UNUSED; pages * len])
        };
        Ok(Self([pool(Side::Keys)?, pool(Side::Values)?]))
    }

    /// The pools, to be read.
    pub fn views(&self) -> [View<'_, u8>; 2] {
        self.0.each_ref().map(|pool| pool.view().cast())
    }

    /// The pools, to be written.
    pub fn views_mut(&mut self) -> [ViewMut<'_, u8>; 2] {
        self.0.each_mut().map(|pool| pool.view_mut().cast())
    }

    /// A copy in other memory.
    pub fn duplicate(&self, rig: &Rig) -> Result<Self, Failure> {
        Ok(Self([rig.duplicate(&self.0[0])?, rig.duplicate(&self.0[1])?]))
    }

    /// Their bits, if their guards are intact.
    pub fn download(&self, rig: &Rig) -> Result<[Vec<u16>; 2], Failure> {
        Ok([rig.download("keys", &self.0[0])?, rig.download("values", &self.0[1])?])
    }
}

/// A plan of [`Recode`] that takes any number of jobs.
pub struct Recoder(Plan<Recode>);

impl Recoder {
    /// The bytes of this many jobs meet any device's alignment.
    const JOBS: usize = 64;

    /// Plans it. Query heads take no part, so that all group sizes share a kernel.
    pub fn plan(device: &Device, heads: Heads, format: KvFormat, recoding: Recoding) -> flashweld::Result<Self> {
        Recode { jobs: Self::JOBS, heads: Heads { query: heads.kv, ..heads }, format, recoding }.plan(device).map(Self)
    }

    /// Runs the jobs.
    pub fn run(&self, rig: &Rig, jobs: &[Job], source: &DevicePools, target: &mut DevicePools) -> Result<(), Failure> {
        const WORDS: usize = Recoder::JOBS * JOB_WORDS;
        let mut words = jobs.as_flattened().to_vec();
        words.resize(words.len().next_multiple_of(WORDS), NO_PAGE);
        let list = rig.upload(&words)?;
        for start in (0..words.len()).step_by(WORDS) {
            self.0.run(&rig.stream, list.part(start..start + WORDS)?, source.views(), target.views_mut())?;
        }
        Ok(rig.stream.synchronize()?)
    }
}

/// The jobs that move pages back to where `jobs` took them from.
pub fn reversed(jobs: &[Job]) -> Vec<Job> {
    jobs.iter().map(|&[source, target, first]| [target, source, first]).collect()
}

/// The elements of a pool that hold one head of one token.
pub fn slot(heads: Heads, page: usize, kv_head: usize, position: usize) -> Range<usize> {
    let start = ((page * heads.kv + kv_head) * PAGE_TOKENS + position % PAGE_TOKENS) * heads.dim;
    start..start + heads.dim
}

/// Rounds floats to the bits of a code's exact rows.
fn narrow(code: KvCode, floats: &[f32], bits: &mut [u16]) {
    match code {
        KvCode::BF16 => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(floats),
        _ => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(floats),
    }
}

/// Reads the bits of a code's exact rows.
pub(crate) fn widen(code: KvCode, bits: &[u16], floats: &mut [f32]) {
    match code {
        KvCode::BF16 => bytemuck::cast_slice::<_, bf16>(bits).convert_to_f32_slice(floats),
        _ => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(floats),
    }
}
