use std::{collections::BTreeMap, f64::consts::TAU};

use flashweld::{KvCode, KvOutput, PAGE_TOKENS, QkvEpilogue, QkvViews, RopeFrequencies, Side, bf16, f16};

use super::{DevicePools, HostPools, plain_rows, slot, widen};
use crate::{Approx, Failure, Guarded, Rig, reference};

/// Where a token is in its sequence, and what its row of the page table says of that place.
#[derive(Debug, Clone, Copy)]
pub enum Placement {
    /// At a position with a page, unless that is [`flashweld::NO_POSITION`] or past the table.
    At(u32),
    /// At a position whose entry is this many pages past the end of the pool.
    PastThePool(u32, u32),
}

impl Placement {
    /// The first position that is past the table.
    pub const TABLE_END: u32 = 1 << 17;

    fn position(self) -> u32 {
        let (Self::At(position) | Self::PastThePool(position, _)) = self;
        position
    }
}

/// RoPE's frequencies, moved to ones that a device holds exactly, which keeps a comparison tight at any position.
pub fn exact_frequencies(epilogue: &QkvEpilogue) -> Vec<f64> {
    let unit = TAU / 2f64.powi(32);
    let frequencies = epilogue.rope.map_or(Vec::new(), |rope| rope.frequencies(10_000.0));
    frequencies.iter().map(|frequency| (frequency / unit).round() * unit).collect()
}

/// Everything that a [`QkvEpilogue`] reads and writes.
pub struct QkvOperands {
    epilogue: QkvEpilogue,
    bias: Vec<f32>,
    frequencies: Vec<f64>,
    /// Each token's position, and the page that it is cached in.
    places: Vec<(u32, Option<usize>)>,
    device_bias: Guarded<f32>,
    device_frequencies: Option<RopeFrequencies>,
    positions: Guarded<u32>,
    queries: Guarded<f32>,
    kv: Kv,
}

enum Kv {
    Floats([Guarded<f32>; 2]),
    Cache { pools: DevicePools, before: HostPools, page_table: Guarded<u32> },
}

impl QkvOperands {
    /// Random operands for a token at each placement. The pools start with `skipped_pages` that nothing uses.
    pub fn new(
        rig: &mut Rig,
        epilogue: QkvEpilogue,
        placements: &[Placement],
        skipped_pages: usize,
    ) -> Result<Self, Failure> {
        let (tokens, heads) = (placements.len(), epilogue.heads);
        let widths = heads.widths();
        let bias = rig.random.bells(widths.iter().sum());
        let frequencies = exact_frequencies(&epilogue);

        // Tokens of one sequence may share an entry. Every other entry names a spare page, which must stay as it is.
        let row_len = Placement::TABLE_END as usize / PAGE_TOKENS;
        let entry = |token: usize| {
            let column = placements[token].position() as usize / PAGE_TOKENS;
            (column < row_len).then(|| token / epilogue.sequence_tokens * row_len + column)
        };
        let entries: BTreeMap<usize, Placement> =
            (0..tokens).filter_map(|token| Some((entry(token)?, placements[token]))).collect();
        let pages = rig.random.permutation(entries.len() + 1);
        let mut table = vec![pages[entries.len()]; tokens / epilogue.sequence_tokens * row_len];
        for ((entry, placement), &page) in entries.into_iter().zip(&pages) {
            table[entry] = match placement {
                Placement::At(_) => page,
                Placement::PastThePool(_, excess) => excess.saturating_add(pages.len() as u32),
            };
        }
        let page = |token: usize| entry(token).map(|entry| table[entry] as usize).filter(|&page| page < pages.len());
        let places: Vec<_> = (0..tokens).map(|token| (placements[token].position(), page(token))).collect();
        table.iter_mut().for_each(|page| *page = page.saturating_add(skipped_pages as u32));

        let kv = if let Some(format) = epilogue.cache {
            let before = HostPools::new(heads, format, &vec![0..PAGE_TOKENS; pages.len()], &mut rig.random, plain_rows);
            Kv::Cache { pools: before.upload(rig, skipped_pages)?, page_table: rig.upload(&table)?, before }
        } else {
            Kv::Floats([rig.output(tokens * widths[1])?, rig.output(tokens * widths[2])?])
        };
        Ok(Self {
            device_bias: rig.upload(&bias)?,
            device_frequencies: epilogue.rope.map(|_| RopeFrequencies::new(rig.device(), &frequencies)).transpose()?,
            positions: rig.upload(&places.iter().map(|place| place.0).collect::<Vec<_>>())?,
            queries: rig.output(tokens * widths[0])?,
            epilogue,
            bias,
            frequencies,
            places,
            kv,
        })
    }

    /// The operands, as a plan takes them.
    pub fn views(&mut self) -> QkvViews<'_> {
        let QkvEpilogue { bias, rope, cache, .. } = self.epilogue;
        QkvViews {
            bias: bias.then(|| self.device_bias.view()),
            frequencies: self.device_frequencies.as_ref(),
            positions: (cache.is_some() || rope.is_some()).then(|| self.positions.view()),
            queries: self.queries.view_mut(),
            kv: match &mut self.kv {
                Kv::Floats([keys, values]) => KvOutput::Floats { keys: keys.view_mut(), values: values.view_mut() },
                Kv::Cache { pools, page_table, .. } => {
                    let [keys, values] = pools.views_mut();
                    KvOutput::Cache { keys, values, page_table: page_table.view() }
                }
            },
        }
    }

    /// Checks the outputs, given the Q, K and V products by token and row.
    pub fn expect(&self, rig: &Rig, products: &[Vec<Approx>; 3]) -> Result<(), Failure> {
        rig.expect("queries", &self.queries, &self.finish(0, &products[0]))?;
        for (side, name) in ["keys", "values"].into_iter().enumerate() {
            let finished = self.finish(side + 1, &products[side + 1]);
            match &self.kv {
                Kv::Floats(outputs) => rig.expect(name, &outputs[side], &finished)?,
                Kv::Cache { pools, before, .. } => {
                    let (bits, side) = (rig.download(name, &pools.0[side])?, Side::BOTH[side]);
                    let expected = self.cached(before, side, &finished);
                    match before.format.code(side) {
                        KvCode::BF16 => rig.expect_values::<bf16>(name, bytemuck::cast_slice(&bits), &expected)?,
                        _ => rig.expect_values::<f16>(name, bytemuck::cast_slice(&bits), &expected)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Applies the bias and RoPE to the product of matrix `index`.
    fn finish(&self, index: usize, product: &[Approx]) -> Vec<Approx> {
        let mut finished = product.to_vec();
        for (row, &(position, _)) in finished.chunks_mut(self.epilogue.heads.widths()[index]).zip(&self.places) {
            reference::finish_qkv(row, index, &self.epilogue, &self.bias, &self.frequencies, position);
        }
        finished
    }

    /// A pool after the tokens' rows are written to it.
    fn cached(&self, before: &HostPools, side: Side, rows: &[Approx]) -> Vec<Approx> {
        let heads = self.epilogue.heads;
        let mut floats = vec![0.0; before.sides[side as usize].len()];
        widen(before.format.code(side), &before.sides[side as usize], &mut floats);
        let mut pool: Vec<Approx> = floats.into_iter().map(Approx::exact).collect();
        for (row, &(position, page)) in rows.chunks(heads.widths()[1]).zip(&self.places) {
            let Some(page) = page else { continue };
            for (kv_head, head) in row.chunks(heads.dim).enumerate() {
                pool[slot(heads, page, kv_head, position as usize)].copy_from_slice(head);
            }
        }
        pool
    }
}
