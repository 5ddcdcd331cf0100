//! What QKV's epilogue reads and writes in a benchmark: one sequence from position 0, whose pages lie in order.

use std::ops::Range;

use flashweld::{Buffer, KvOutput, PAGE_TOKENS, QkvEpilogue, QkvViews, RopeFrequencies, Stream, ViewMut, f16};
use flashweld_check::{
    Approx, Element, Failure, Rig,
    data::{exact_frequencies, slot},
    reference,
};

pub struct Prompt {
    epilogue: QkvEpilogue,
    bias: (Vec<f32>, Buffer<f32>),
    frequencies: (Vec<f64>, Option<RopeFrequencies>),
    positions: Buffer<u32>,
    page_table: Buffer<u32>,
    pools: [Buffer<f16>; 2],
}

impl Prompt {
    /// Room for `tokens`. The epilogue writes to the cache.
    pub fn new(rig: &mut Rig, epilogue: QkvEpilogue, tokens: usize) -> flashweld::Result<Self> {
        let (bias, frequencies) =
            (rig.random.bells(epilogue.heads.widths().iter().sum()), exact_frequencies(&epilogue));
        let (device, pages) = (rig.device(), tokens.div_ceil(PAGE_TOKENS));
        let counting = |len: usize| Buffer::from_slice(device, &(0..len as u32).collect::<Vec<_>>());
        let pool = || Buffer::zeros(device, pages * epilogue.heads.page_elements());
        let turns = epilogue.rope.map(|_| RopeFrequencies::new(device, &frequencies)).transpose()?;
        let device_bias = Buffer::from_slice(device, &bias)?;
        Ok(Self {
            epilogue,
            bias: (bias, device_bias),
            frequencies: (frequencies, turns),
            positions: counting(tokens)?,
            page_table: counting(pages)?,
            pools: [pool()?, pool()?],
        })
    }

    /// The operands of the first tokens.
    pub fn views<'a>(&'a mut self, tokens: usize, queries: ViewMut<'a, f32>) -> flashweld::Result<QkvViews<'a>> {
        let [keys, values] = self.pools.each_mut().map(Buffer::view_mut);
        Ok(QkvViews {
            bias: self.epilogue.bias.then(|| self.bias.1.view()),
            frequencies: self.frequencies.1.as_ref(),
            positions: Some(self.positions.slice(0..tokens)?),
            queries,
            kv: KvOutput::Cache { keys: keys.cast(), values: values.cast(), page_table: self.page_table.view() },
        })
    }

    /// Overwrites the page of a token.
    pub fn poison(&mut self, stream: &Stream, token: usize) -> flashweld::Result<()> {
        let page = self.page(token);
        let poison = vec![f16::POISON; page.len()];
        self.pools.iter_mut().try_for_each(|pool| stream.write(pool.slice_mut(page.clone())?, &poison))
    }

    /// Turns a token's Q, K and V products into its outputs, and checks those that are in the cache.
    pub fn finish_and_check(&self, rig: &Rig, token: usize, products: &mut [Vec<Approx>]) -> Result<(), Failure> {
        let heads = self.epilogue.heads;
        for (index, product) in products.iter_mut().enumerate() {
            reference::finish_qkv(product, index, &self.epilogue, &self.bias.0, &self.frequencies.0, token as u32);
        }
        for ((name, pool), expected) in ["keys", "values"].into_iter().zip(&self.pools).zip(&products[1..]) {
            let page = rig.stream.to_vec(pool.slice(self.page(token))?)?;
            let cached: Vec<f16> = (0..heads.kv).flat_map(|head| &page[slot(heads, 0, head, token)]).copied().collect();
            rig.expect_values(name, &cached, expected)?;
        }
        Ok(())
    }

    fn page(&self, token: usize) -> Range<usize> {
        let (page, len) = (token / PAGE_TOKENS, self.epilogue.heads.page_elements());
        page * len..(page + 1) * len
    }
}
