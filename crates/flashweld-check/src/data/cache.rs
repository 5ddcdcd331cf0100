//! Sequences in a paged cache of any format, as decode attention reads them.

use std::{collections::BTreeSet, ops::Range};

use flashweld::{
    DecodeAttention, DecodeOptions, FIRST_TOKENS, NO_PAGE, NO_POSITION, PAGE_TOKENS, PagedKv, Pools, Side,
};
use rayon::prelude::*;

use super::{Decoder, DevicePools, HostPools, Job, Random, Row, Rows, reversed};
use crate::{Approx, Failure, Guarded, Rig, reference};

/// The exact rows of some sequences, in shuffled pages, with NaN in every slot that is not in use. Its queries are the
/// last tokens of each sequence.
pub struct HostCache {
    /// Every page of every sequence.
    pub pools: HostPools,
    /// A row of pages for each sequence. Entries that are not in use are [`NO_PAGE`].
    pub table: Vec<Vec<u32>>,
    /// Each token's position.
    pub positions: Vec<u32>,
    /// The sequences whose coded page of first tokens is missing.
    pub lost_first_tokens: Vec<usize>,
    sinks: Vec<f32>,
    /// A page of NaN.
    spare: u32,
}

/// A [`HostCache`] on a device, with only the table entries that its queries need.
pub struct DeviceCache {
    pub(crate) exact: Paged,
    coded: Option<Paged>,
    positions: Guarded<u32>,
    sinks: Option<Guarded<f32>>,
}

pub(crate) struct Paged {
    pub pools: DevicePools,
    table: Guarded<u32>,
}

impl HostCache {
    /// A sequence of each length. One that is shorter than its queries pads them.
    pub fn new(descriptor: &DecodeAttention, lengths: &[usize], random: &mut Random, rows: impl Rows) -> Self {
        let DecodeAttention { heads, options: DecodeOptions { format, sequence_tokens, .. }, .. } = *descriptor;
        let page_counts = lengths.iter().map(|length| length.div_ceil(PAGE_TOKENS));
        let (pages, row_len) = (page_counts.clone().sum::<usize>() + 1, page_counts.max().unwrap_or(0).max(1));
        let shuffled = random.permutation(pages);
        let (mut free, mut page_positions) = (shuffled[1..].iter(), vec![0..0; pages]);
        let mut table = vec![vec![NO_PAGE; row_len]; lengths.len()];
        for (row, &length) in table.iter_mut().zip(lengths) {
            for ((first, entry), &page) in (0..length).step_by(PAGE_TOKENS).zip(row).zip(&mut free) {
                (*entry, page_positions[page as usize]) = (page, first..length);
            }
        }
        let queries = |&length: &usize| {
            let positions = length.saturating_sub(sequence_tokens) as u32..length as u32;
            positions.chain(std::iter::repeat(NO_POSITION)).take(sequence_tokens)
        };
        Self {
            pools: HostPools::new(heads, format, &page_positions, random, rows),
            table,
            positions: lengths.iter().flat_map(queries).collect(),
            lost_first_tokens: Vec::new(),
            sinks: (0..heads.query).map(|_| 2.0 + random.bell()).collect(),
            spare: shuffled[0],
        }
    }

    /// Uploads it for a decoder. With a coded format it also returns the pools as the device decodes them. The pools
    /// that hold earlier pages start with `skipped_pages` that nothing uses.
    pub fn upload(
        &self,
        rig: &Rig,
        decoder: &Decoder,
        skipped_pages: usize,
    ) -> Result<(DeviceCache, Option<HostPools>), Failure> {
        let DecodeAttention { heads, options, .. } = *decoder.descriptor();
        let (positions, sinks) = (rig.upload(&self.positions)?, options.sinks.then(|| rig.upload(&self.sinks)));
        let (sinks, pages, skipped) = (sinks.transpose()?, self.pools.pages(), skipped_pages as u32);
        let Some([encoder, expander]) = &decoder.recoders else {
            let table = self.visible_table(options, |seen| seen, |page| page.saturating_add(skipped));
            let exact = Paged { pools: self.pools.upload(rig, skipped_pages)?, table: rig.upload(&table.concat())? };
            return Ok((DeviceCache { exact, coded: None, positions, sinks }, None));
        };

        // The exact pools keep the queries' own pages alone. A bad page stays as far past the end of its pool.
        let own = self.visible_table(options, |seen| seen.end - 1..seen.end, |page| page).concat();
        let kept = own.iter().copied().filter(|&page| (page as usize) < pages).chain([self.spare]);
        let kept = Vec::from_iter(kept.collect::<BTreeSet<_>>());
        let renumber = |&page: &u32| match kept.binary_search(&page) {
            Ok(index) => index as u32,
            Err(_) if page == NO_PAGE => page,
            Err(_) => page - (pages - kept.len()) as u32,
        };
        let table = rig.upload(&own.iter().map(renumber).collect::<Vec<_>>())?;
        let exact = Paged { pools: self.pools.select(&kept).upload(rig, 0)?, table };

        let (jobs, table) = self.closing(options, skipped);
        let mut rows = self.pools.upload(rig, 0)?;
        let mut pools = DevicePools::unused(rig, (heads, options.format), self.table.len() + pages, skipped_pages)?;
        encoder.run(rig, &jobs, &rows, &mut pools)?;
        expander.run(rig, &reversed(&jobs), &pools, &mut rows)?;
        let coded = Some(Paged { pools, table: rig.upload(&table)? });
        Ok((DeviceCache { exact, coded, positions, sinks }, Some(self.pools.download(rig, &rows)?)))
    }

    /// The jobs that code the pages before the queries' own, and the coded table. The pages of first tokens come first.
    fn closing(&self, options: DecodeOptions, skipped: u32) -> (Vec<Job>, Vec<u32>) {
        let coded = |page: u32| page.saturating_add(skipped + self.table.len() as u32);
        let (mut jobs, mut table) = (Vec::new(), Vec::new());
        let earlier = self.visible_table(options, |seen| seen.start..seen.end - 1, |page| page);
        for (sequence, row) in earlier.into_iter().enumerate() {
            let is_closed = |page: u32| page != self.spare && (page as usize) < self.pools.pages();
            let first = if is_closed(row[0]) { skipped + sequence as u32 } else { NO_PAGE };
            let closed = row.iter().enumerate().filter(|&(_, &page)| is_closed(page));
            jobs.extend(closed.map(|(index, &page)| [page, coded(page), if index == 0 { first } else { NO_PAGE }]));
            table.push(if self.lost_first_tokens.contains(&sequence) { NO_PAGE } else { first });
            // Rows of two widths, so that no kernel can derive one table's width from the other's.
            table.extend(row.iter().map(|&page| coded(page)).chain(vec![NO_PAGE; row.len() % 2]));
        }
        (jobs, table)
    }

    /// The table with only the entries that `needed` picks from the pages that each query sees. The others name no page
    /// or the spare one, in turn.
    fn visible_table(
        &self,
        options: DecodeOptions,
        needed: fn(Range<usize>) -> Range<usize>,
        renumber: impl Fn(u32) -> u32,
    ) -> Vec<Vec<u32>> {
        let row = |(sequence, (row, positions)): (usize, (&Vec<u32>, &[u32]))| {
            let seen = positions.iter().map(|&position| seen_keys(options, position)).filter(|keys| !keys.is_empty());
            let ranges: Vec<_> = seen.map(|keys| needed(pages_of(keys))).collect();
            let entry = |(index, &page): (usize, &u32)| {
                let is_needed = ranges.iter().any(|range| range.contains(&index));
                renumber(if is_needed { page } else { [NO_PAGE, self.spare][(sequence + index) % 2] })
            };
            row.iter().enumerate().map(entry).collect()
        };
        self.table.iter().zip(self.positions.chunks(options.sequence_tokens)).enumerate().map(row).collect()
    }

    /// Attention of `queries`, which reads each side's coded rows from `closed`. Of a sequence that would take more
    /// than `budget` products of keys' elements, only a sample of the heads is worked out.
    pub fn attend(
        &self,
        descriptor: &DecodeAttention,
        closed: [&HostPools; 2],
        queries: &[f32],
        budget: usize,
    ) -> Vec<Approx> {
        let DecodeAttention { heads, options, .. } = *descriptor;
        let (each, sequence_heads) = (options.sequence_tokens, options.sequence_tokens * heads.query);
        let is_sound: Vec<bool> = (0..self.positions.len()).map(|token| self.is_sound(options, token)).collect();
        let head = |(index, query): (usize, &[f32])| {
            let (token, head, sequence) = (index / heads.query, index % heads.query, index / sequence_heads);
            let seen = seen_keys(options, self.positions[token]);
            if is_sound[sequence * each..][..each].contains(&false) {
                return vec![if is_sound[token] { Approx::ANY } else { Approx::exact(f64::NAN) }; heads.dim];
            }
            let stride = (sequence_heads * seen.len() * heads.dim).div_ceil(budget).max(1);
            if !(index % sequence_heads).is_multiple_of(coprime_from(stride, heads.query)) {
                return vec![Approx::FINITE; heads.dim];
            }
            let own_page = seen.end.saturating_sub(1) / PAGE_TOKENS;
            let rows = |side: Side| {
                let row = |position: usize| {
                    let page = position / PAGE_TOKENS;
                    let is_coded = options.format.code(side).is_coded() && position >= FIRST_TOKENS && page < own_page;
                    let pools = if is_coded { closed[side as usize] } else { &self.pools };
                    pools.bits(
                        self.table[sequence][page] as usize,
                        Row { side, position, kv_head: head / heads.group() },
                    )
                };
                seen.clone().map(row).collect()
            };
            reference::attend(descriptor, query, options.sinks.then(|| self.sinks[head]), &Side::BOTH.map(rows))
        };
        queries.par_chunks(heads.dim).enumerate().flat_map_iter(head).collect()
    }

    /// Whether every page that a token needs is there.
    fn is_sound(&self, options: DecodeOptions, token: usize) -> bool {
        let (sequence, seen) = (token / options.sequence_tokens, seen_keys(options, self.positions[token]));
        let needs_first = options.format.is_coded() && seen.start < FIRST_TOKENS && seen.end > PAGE_TOKENS;
        let is_there =
            |index| self.table[sequence].get(index).is_some_and(|&page: &u32| (page as usize) < self.pools.pages());
        pages_of(seen).all(is_there) && !(needs_first && self.lost_first_tokens.contains(&sequence))
    }
}

fn seen_keys(options: DecodeOptions, position: u32) -> Range<usize> {
    let end = position.wrapping_add(1) as usize;
    options.window.map_or(0, |window| end.saturating_sub(window))..end
}

fn pages_of(keys: Range<usize>) -> Range<usize> {
    keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS)
}

/// The first stride from `least` that meets every one of `heads`.
fn coprime_from(least: usize, heads: usize) -> usize {
    let shares_factor =
        |stride: usize| (2..=heads).any(|factor| stride.is_multiple_of(factor) && heads.is_multiple_of(factor));
    (least..).find(|&stride| !shares_factor(stride)).expect("there is a larger prime")
}

impl DeviceCache {
    /// The cache, as attention takes it.
    pub fn view(&self) -> PagedKv<'_> {
        PagedKv {
            exact: self.exact.view(),
            coded: self.coded.as_ref().map(Paged::view),
            positions: self.positions.view(),
            sinks: self.sinks.as_ref().map(Guarded::view),
        }
    }

    /// A copy in other memory.
    pub fn duplicate(&self, rig: &Rig) -> Result<Self, Failure> {
        Ok(Self {
            exact: self.exact.duplicate(rig)?,
            coded: self.coded.as_ref().map(|coded| coded.duplicate(rig)).transpose()?,
            positions: rig.duplicate(&self.positions)?,
            sinks: self.sinks.as_ref().map(|sinks| rig.duplicate(sinks)).transpose()?,
        })
    }
}

impl Paged {
    fn view(&self) -> Pools<'_> {
        let [keys, values] = self.pools.views();
        Pools { keys, values, page_table: self.table.view() }
    }

    fn duplicate(&self, rig: &Rig) -> Result<Self, Failure> {
        Ok(Self { pools: self.pools.duplicate(rig)?, table: rig.duplicate(&self.table)? })
    }
}
