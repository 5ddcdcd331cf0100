//! The operands of an [`Attention`].

use std::ops::Range;

use bytemuck::Pod;
use flashweld::{Attention, AttentionExtras, AttentionViews, Keys, MaskKind, Queries, Strides, View, ViewMut};

use super::{Content, Random, Scenario, scenario::UNOWNED_TOKENS};
use crate::{Failure, Float, Guarded, Rig};

/// Spreads the scores enough that a few keys stand out.
const QUERY_SIZE: f32 = 2.0;
/// What a ramp adds to the score in 64 keys. A kernel may let its maximum go stale by 5.5.
const RAMP_RATES: [f32; 6] = [12.0, 7.0, 4.0, 1.0, 0.2, -6.0];

/// Everything that a call reads. An operand that the descriptor does not use is empty.
#[derive(Clone)]
pub struct HostAttention<T> {
    /// What is computed. Any descriptor whose tensors fit may take its place.
    pub descriptor: Attention,
    /// The queries, keys and values.
    pub inputs: [Vec<T>; 3],
    /// The boolean mask.
    pub mask: Vec<u8>,
    /// The bias.
    pub bias: Vec<T>,
    pub(crate) slopes: Vec<f32>,
    pub(crate) sinks: Vec<f32>,
    /// Dropout's seed.
    pub seed: [u32; 2],
    /// What quantized queries, keys and values stand for, contiguous and token-major. The reference reads these instead.
    pub(crate) decoded: [Option<Vec<f32>>; 3],
    /// The error that each product of a quantized query and key may have, beyond that of a sum.
    pub(crate) product_error: f64,
    /// Of packed queries, and of packed keys.
    offsets: [Vec<u32>; 2],
    key_lengths: Vec<u32>,
    page_table: Vec<u32>,
}

/// [`HostAttention`] on a device.
pub struct DeviceAttention<T> {
    /// The queries, keys and values.
    pub inputs: [Guarded<T>; 3],
    mask: Option<Guarded<u8>>,
    bias: Option<Guarded<T>>,
    per_head: [Option<Guarded<f32>>; 2],
    tables: [Option<Guarded<u32>>; 5],
}

impl<T: Float> HostAttention<T> {
    /// A call that has only these operands so far.
    pub fn new(descriptor: Attention, inputs: [Vec<T>; 3]) -> Self {
        let (mask, bias, slopes, sinks, seed, decoded, offsets, key_lengths, page_table) = Default::default();
        Self {
            descriptor,
            inputs,
            mask,
            bias,
            slopes,
            sinks,
            seed,
            decoded,
            product_error: 0.0,
            offsets,
            key_lengths,
            page_table,
        }
    }

    /// Random operands.
    pub(crate) fn random(scenario: &Scenario, random: &mut Random) -> Self {
        let (is_ramp, unit) = (scenario.content == Content::Ramp, (scenario.descriptor.qk_dim as f32).sqrt());
        Self::filled(scenario, random, |random, tensor, [token, _, dim]| match (tensor, is_ramp && dim == 0) {
            (0, true) => random.pick(&RAMP_RATES),
            (1, true) => token as f32 / 64.0 * unit,
            (0, false) => QUERY_SIZE * random.bell(),
            _ => random.bell(),
        })
    }

    /// Operands whose queries, keys and values come from their tensor's index and their token, head and dimension.
    /// Every element that the call may not read is NaN.
    pub(crate) fn filled(
        scenario: &Scenario,
        random: &mut Random,
        element: impl Fn(&mut Random, usize, [usize; 3]) -> f32,
    ) -> Self {
        let descriptor = scenario.descriptor;
        let (extents, strides) = (descriptor.extents(), descriptor.tensor_strides());
        let mut call = Self::new(descriptor, [0, 1, 2].map(|at| vec![T::POISON; extents[at].span(strides[at])]));
        call.place_sequences(&scenario.lengths, random);
        for sequence in (0..descriptor.batch).filter(|&sequence| !scenario.is_spoiled(sequence)) {
            for (tensor, extent) in extents[..3].iter().enumerate() {
                for index in 0..call.lengths(sequence)[tensor.min(1)] * extent.heads {
                    let (token, head) = (index / extent.heads, index % extent.heads);
                    let row = call.row(tensor, sequence, token, head);
                    for (dim, slot) in call.inputs[tensor][row].iter_mut().enumerate() {
                        *slot = T::nearest(element(random, tensor, [token, head, dim]));
                    }
                }
            }
        }
        let heads = |present: bool| 0..if present { descriptor.heads } else { 0 };
        call.slopes =
            heads(descriptor.alibi).map(|_| random.factor().abs() / (2 << random.within(0..8)) as f32).collect();
        call.sinks = heads(descriptor.sinks).map(|_| 3.0 + 3.0 * random.bell()).collect();
        call.fill_mask(random);
        if descriptor.dropout.is_some() {
            random.fill(&mut call.seed);
        }
        call
    }

    fn place_sequences(&mut self, lengths: &[[usize; 2]], random: &mut Random) {
        let Attention { queries, keys, .. } = self.descriptor;
        for (axis, is_packed) in [(0, matches!(queries, Queries::Packed(_))), (1, matches!(keys, Keys::Packed(_)))] {
            let steps = [UNOWNED_TOKENS].into_iter().chain(lengths.iter().map(|pair| pair[axis])).filter(|_| is_packed);
            let mut end = 0;
            for step in steps {
                end += step as u32;
                self.offsets[axis].push(end);
            }
        }
        if matches!(keys, Keys::Padded(_) | Keys::Paged { .. }) {
            self.key_lengths = lengths.iter().map(|pair| pair[1] as u32).collect();
        }
        if let Keys::Paged { pages, page_tokens, table_width } = keys {
            let mut free = random.permutation(pages);
            let junk = [free[0], pages as u32, 1 << 30, u32::MAX];
            for &[_, keys] in lengths {
                let used = keys.div_ceil(page_tokens);
                self.page_table.extend(free.drain(free.len() - used..));
                self.page_table.extend((used..table_width).map(|_| random.pick(&junk)));
            }
        }
    }

    /// Hides scattered keys, and in some rows the first keys, the last or all. Half of a bias's rows hide with the most
    /// negative finite value, as transformers does.
    fn fill_mask(&mut self, random: &mut Random) {
        let Attention { batch, heads, mask: Some(mask), .. } = self.descriptor else { return };
        let (span, [queries, keys]) = (self.descriptor.mask_span(&mask), mask.covers);
        match mask.kind {
            MaskKind::Boolean => self.mask = vec![u8::MAX; span],
            MaskKind::Bias => self.bias = vec![T::POISON; span],
        }
        let [sequence_step, head_step, query_step, key_step] = mask.strides;
        let mut starts: Vec<usize> = (0..batch * heads * queries)
            .map(|row| {
                row / queries / heads * sequence_step + row / queries % heads * head_step + row % queries * query_step
            })
            .collect();
        starts.sort_unstable();
        starts.dedup();
        for &start in &starts {
            let cut = random.within(0..keys);
            // A mask of a few rows that hid them all would leave nothing to check.
            let shown = [0..keys, cut..keys, 0..cut + 1, 0..keys, 0..keys, cut..keys, 0..0];
            let shown = &shown[random.within(0..shown.len() - usize::from(starts.len() < 4))];
            let hidden = random.pick(&[T::LOWEST, T::nearest(f32::NEG_INFINITY)]);
            for key in 0..if key_step == 0 { 1 } else { keys } {
                let (at, is_seen) = (start + key * key_step, shown.contains(&key) && random.within(0..5) > 0);
                match mask.kind {
                    MaskKind::Boolean => self.mask[at] = if is_seen { random.pick(&[1, 1, 2, 128, 255]) } else { 0 },
                    MaskKind::Bias => self.bias[at] = if is_seen { T::nearest(2.0 * random.bell()) } else { hidden },
                }
            }
        }
    }

    /// Makes the junk of [`Content::Junk`], after which only a device may read the operands.
    pub(crate) fn corrupt(&mut self, random: &mut Random) {
        let mut spoil = |words: &mut [u32]| {
            for word in words {
                *word =
                    random.pick(&[*word, *word / 2, word.wrapping_add(300), 1 << 20, 1 << 31, u32::MAX - 7, u32::MAX]);
            }
        };
        self.offsets.iter_mut().for_each(|offsets| spoil(offsets));
        for table in [&mut self.key_lengths, &mut self.page_table].into_iter().filter(|table| !table.is_empty()) {
            let width = table.len() / self.descriptor.batch;
            table.chunks_mut(width).skip(1).step_by(2).for_each(&mut spoil);
        }
    }

    /// The queries and the keys of a sequence.
    pub fn lengths(&self, sequence: usize) -> [usize; 2] {
        let packed = |axis: usize| (self.offsets[axis][sequence + 1] - self.offsets[axis][sequence]) as usize;
        let queries = if let Queries::Each(queries) = self.descriptor.queries { queries } else { packed(0) };
        match self.descriptor.keys {
            Keys::Each(keys) => [queries, keys],
            Keys::Packed(_) => [queries, packed(1)],
            Keys::Padded(_) | Keys::Paged { .. } => [queries, self.key_lengths[sequence] as usize],
        }
    }

    /// The elements of one head of a sequence's token, in a tensor of [`Attention::extents`].
    pub fn row(&self, tensor: usize, sequence: usize, token: usize, head: usize) -> Range<usize> {
        self.row_by(self.descriptor.tensor_strides()[tensor], tensor, [sequence, token, head])
    }

    /// The same in a tensor of that shape with other strides.
    pub fn row_by(&self, strides: Strides, tensor: usize, [sequence, token, head]: [usize; 3]) -> Range<usize> {
        let is_kv = matches!(tensor, 1 | 2);
        let (outer, token) = match (self.descriptor.keys, self.offsets[usize::from(is_kv)].get(sequence)) {
            (_, Some(&start)) => (0, start as usize + token),
            (Keys::Paged { page_tokens, table_width, .. }, None) if is_kv => {
                (self.page_table[sequence * table_width + token / page_tokens] as usize, token % page_tokens)
            }
            _ => (sequence, token),
        };
        let start = outer * strides.batch + token * strides.token + head * strides.head;
        start..start + self.descriptor.extents()[tensor].dim
    }

    /// Appends what one head of a sequence's token stands for.
    pub(crate) fn gather(&self, tensor: usize, at: [usize; 3], gathered: &mut Vec<f32>) {
        match &self.decoded[tensor] {
            Some(decoded) => {
                gathered.extend(&decoded[self.row_by(self.descriptor.extents()[tensor].token_major(), tensor, at)])
            }
            None => {
                let row = self.row(tensor, at[0], at[1], at[2]);
                gathered.extend(self.inputs[tensor][row].iter().map(|&element| element.into() as f32));
            }
        }
    }

    /// Uploads them.
    pub fn upload(&self, rig: &Rig) -> Result<DeviceAttention<T>, Failure> {
        fn some<E: Pod>(rig: &Rig, values: &[E]) -> Result<Option<Guarded<E>>, Failure> {
            (!values.is_empty()).then(|| rig.upload(values)).transpose()
        }
        let ([queries, keys, values], [query_offsets, key_offsets]) = (&self.inputs, &self.offsets);
        Ok(DeviceAttention {
            inputs: [rig.upload(queries)?, rig.upload(keys)?, rig.upload(values)?],
            mask: some(rig, &self.mask)?,
            bias: some(rig, &self.bias)?,
            per_head: [some(rig, &self.slopes)?, some(rig, &self.sinks)?],
            tables: [
                some(rig, query_offsets)?,
                some(rig, key_offsets)?,
                some(rig, &self.key_lengths)?,
                some(rig, &self.page_table)?,
                self.descriptor.dropout.map(|_| rig.upload(&self.seed)).transpose()?,
            ],
        })
    }
}

impl<T: Pod> DeviceAttention<T> {
    /// The views of a run.
    pub fn views<'a>(&'a self, output: ViewMut<'a, T>, log_sum_exp: Option<ViewMut<'a, f32>>) -> AttentionViews<'a, T> {
        AttentionViews { log_sum_exp, extras: self.extras(), ..AttentionViews::new(self.input_views(), output) }
    }

    /// The queries, keys and values.
    pub fn input_views(&self) -> [View<'_, T>; 3] {
        self.inputs.each_ref().map(Guarded::view)
    }

    /// The optional inputs.
    pub fn extras(&self) -> AttentionExtras<'_, T> {
        fn view<E: Pod>(operand: &Option<Guarded<E>>) -> Option<View<'_, E>> {
            operand.as_ref().map(Guarded::view)
        }
        let [query_offsets, key_offsets, key_lengths, page_table, seed] = self.tables.each_ref().map(view);
        let ([slopes, sinks], mask, bias) = (self.per_head.each_ref().map(view), view(&self.mask), view(&self.bias));
        AttentionExtras { query_offsets, key_offsets, key_lengths, page_table, mask, bias, slopes, sinks, seed }
    }
}
