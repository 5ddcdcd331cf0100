use flashweld::{Heads, NO_POSITION, PAGE_TOKENS, PagedKv, Pools, f16};
use rayon::prelude::*;

use super::Random;
use crate::{Approx, Failure, Guarded, Rig, reference};

/// A paged cache whose pages are shuffled, with NaN in every slot that is not in use.
pub struct HostCache {
    heads: Heads,
    keys: Vec<f16>,
    values: Vec<f16>,
    /// A row of pages for each token. Entries that are not in use are `u32::MAX`.
    pub table: Vec<Vec<u32>>,
    /// Each token's position.
    pub positions: Vec<u32>,
}

/// A [`HostCache`] on a device.
pub struct DeviceCache {
    keys: Guarded<f16>,
    /// The pool of values.
    pub values: Guarded<f16>,
    page_table: Guarded<u32>,
    positions: Guarded<u32>,
}

impl HostCache {
    /// Random keys and values, with a sequence of each length.
    pub fn random(heads: Heads, lengths: &[usize], random: &mut Random) -> Self {
        Self::new(heads, lengths, random, |random, _| random.bell(), |random, _| random.bell())
    }

    /// A sequence of each length. `key` and `value` give the element at a position, KV head and dimension.
    pub fn new(
        heads: Heads,
        lengths: &[usize],
        random: &mut Random,
        key: impl Fn(&mut Random, [usize; 3]) -> f32 + Sync,
        value: impl Fn(&mut Random, [usize; 3]) -> f32 + Sync,
    ) -> Self {
        let page_counts = lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS));
        let (pages, row_len) = (page_counts.clone().sum::<usize>() + 1, page_counts.max().unwrap_or(0).max(1));
        let mut free = random.permutation(pages).into_iter();
        let mut page_positions = vec![0..0; pages];
        let mut table = vec![vec![u32::MAX; row_len]; lengths.len()];
        for (row, &length) in table.iter_mut().zip(lengths) {
            for ((first, entry), page) in (0..length).step_by(PAGE_TOKENS).zip(row).zip(&mut free) {
                (*entry, page_positions[page as usize]) = (page, first..length);
            }
        }
        let mut pool = |element: &(dyn Fn(&mut Random, [usize; 3]) -> f32 + Sync)| {
            let mut pool = vec![f16::NAN; pages * heads.page_elements()];
            random.fill_chunks(&mut pool, PAGE_TOKENS * heads.dim, |random, index, slots| {
                for (position, slot) in page_positions[index / heads.kv].clone().zip(slots.chunks_mut(heads.dim)) {
                    for (dim, half) in slot.iter_mut().enumerate() {
                        *half = f16::from_f32(element(random, [position, index % heads.kv, dim]));
                    }
                }
            });
            pool
        };
        let positions = lengths.iter().map(|&length| length.checked_sub(1).map_or(NO_POSITION, |last| last as u32));
        Self { heads, keys: pool(&key), values: pool(&value), table, positions: positions.collect() }
    }

    /// The pages in a pool.
    pub fn pages(&self) -> usize {
        self.keys.len() / self.heads.page_elements()
    }

    /// Uploads it, behind `skipped_pages` pages that nothing uses.
    pub fn upload(&self, rig: &Rig, skipped_pages: usize) -> Result<DeviceCache, Failure> {
        let skipped = skipped_pages * self.heads.page_elements();
        let table: Vec<u32> =
            self.table.iter().flatten().map(|page| page.saturating_add(skipped_pages as u32)).collect();
        Ok(DeviceCache {
            keys: rig.upload_after(skipped, &self.keys)?,
            values: rig.upload_after(skipped, &self.values)?,
            page_table: rig.upload(&table)?,
            positions: rig.upload(&self.positions)?,
        })
    }

    /// Attention of `queries`. Counting the heads of all tokens, only every `stride`th is worked out.
    pub fn attend(&self, queries: &[f32], scale: f32, stride: usize) -> Vec<Approx> {
        let Heads { query: heads, dim, .. } = self.heads;
        let head = |(index, query): (usize, &[f32])| {
            if !index.is_multiple_of(stride) {
                return vec![Approx::ANY; dim];
            }
            match self.rows(index / heads, index % heads / self.heads.group()) {
                Some(rows) => reference::attend(query, scale, &rows),
                None => vec![Approx::exact(f64::NAN); dim],
            }
        };
        queries.par_chunks(dim).enumerate().flat_map_iter(head).collect()
    }

    /// The keys and values that a token sees, unless a page is missing.
    fn rows(&self, token: usize, kv_head: usize) -> Option<Vec<(&[f16], &[f16])>> {
        let row = |position: usize| {
            let page = *self.table[token].get(position / PAGE_TOKENS)? as usize;
            let slot = slot(self.heads, page, kv_head, position);
            Some((self.keys.get(slot.clone())?, self.values.get(slot)?))
        };
        (0..self.positions[token].wrapping_add(1) as usize).map(row).collect()
    }
}

impl DeviceCache {
    /// The cache, as attention takes it.
    pub fn view(&self) -> PagedKv<'_> {
        let (keys, values) = (self.keys.view().cast(), self.values.view().cast());
        let exact = Pools { keys, values, page_table: self.page_table.view() };
        PagedKv { exact, coded: None, positions: self.positions.view(), sinks: None }
    }
}

/// The elements of a pool that hold one head of one token.
pub fn slot(heads: Heads, page: usize, kv_head: usize, position: usize) -> std::ops::Range<usize> {
    let start = ((page * heads.kv + kv_head) * PAGE_TOKENS + position % PAGE_TOKENS) * heads.dim;
    start..start + heads.dim
}
