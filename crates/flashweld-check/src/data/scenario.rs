//! The sizes and layout of one attention call, which are known before it has any data.

use std::fmt;

use flashweld::{Attention, AttentionStrides, Corner, Extent, Keys, Mask, Queries, Strides, Window};

use super::Random;

/// The packed tokens before the first sequence, and after the last, that belong to none.
pub(super) const UNOWNED_TOKENS: usize = 3;
/// The pages of a pool that belong to no sequence.
const SPARE_PAGES: usize = 2;
const HEADS: [[usize; 2]; 11] =
    [[1, 1], [2, 2], [5, 5], [2, 1], [8, 1], [8, 2], [3, 1], [6, 2], [14, 2], [71, 1], [160, 1]];

/// What the inputs hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Random,
    /// Scores that keep rising along the keys, at another rate for each query. For a few they fall.
    Ramp,
    /// NaN in every odd sequence.
    NanNeighbours,
    /// Junk in all offsets, and in the length and the page numbers of every odd sequence.
    Junk,
}

/// How a tensor is strided.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    TokenMajor,
    HeadMajor,
    /// `[token, batch, head, dim]`.
    BatchInside,
    /// A third of each token of a fused QKV.
    Sliced,
    /// An aligned gap after each row.
    Spaced,
    /// Odd gaps on every axis.
    Unaligned,
    /// An input with one stride of 0.
    Broadcast,
}

/// A descriptor, with what only the device's memory says about it.
#[derive(Debug, Clone)]
pub(crate) struct Scenario {
    pub descriptor: Attention,
    /// The queries and the keys of each sequence.
    pub lengths: Vec<[usize; 2]>,
    pub content: Content,
}

impl Scenario {
    /// A contiguous call with the options of `variant`, whose sizes serve only as the least room for padded keys.
    pub fn new(variant: Attention, [heads, kv_heads]: [usize; 2], lengths: &[[usize; 2]]) -> Self {
        let along = |axis: usize| lengths.iter().map(move |pair| pair[axis]);
        let longest = [0, 1].map(|axis| along(axis).fold(1, usize::max));
        let packed = |axis| along(axis).sum::<usize>() + 2 * UNOWNED_TOKENS;
        let queries = match variant.queries {
            Queries::Each(_) => Queries::Each(longest[0]),
            Queries::Packed(_) => Queries::Packed(packed(0)),
        };
        let keys = match variant.keys {
            Keys::Each(_) => Keys::Each(longest[1]),
            Keys::Padded(room) => Keys::Padded(room.max(longest[1])),
            Keys::Packed(_) => Keys::Packed(packed(1)),
            Keys::Paged { page_tokens, .. } => Keys::Paged {
                pages: along(1).map(|keys| keys.div_ceil(page_tokens)).sum::<usize>() + SPARE_PAGES,
                page_tokens,
                table_width: longest[1] / page_tokens + 1,
            },
        };
        let mask = variant.mask.map(|mask| Mask { covers: longest, strides: [0, 0, longest[1], 1], ..mask });
        let descriptor = Attention { batch: lengths.len(), queries, keys, heads, kv_heads, mask, ..variant };
        Self { descriptor, lengths: lengths.to_vec(), content: Content::Random }
    }

    /// A call whose longest sequence has these lengths, with all else drawn that needs no kernel of its own. The heads
    /// keep it within about `most_products` multiplications, so that a software adapter can run it.
    pub fn draw(
        mut variant: Attention,
        longest: [usize; 2],
        odd_strides: bool,
        most_products: usize,
        random: &mut Random,
    ) -> Self {
        let products = longest[0] * longest[1] * (variant.qk_dim + variant.v_dim);
        let fitting = (most_products / products).max(1);
        let is_ragged = matches!(variant.queries, Queries::Packed(_)) || !matches!(variant.keys, Keys::Each(_));
        let batch = if is_ragged { random.within(2..6) } else { random.within(1..4).min(fitting) };
        let choices: Vec<_> = HEADS.into_iter().filter(|heads| heads[0] <= fitting.div_ceil(batch)).collect();
        let mut lengths = vec![longest; batch];
        for pair in &mut lengths[1..] {
            *pair = longest.map(|most| random.within(0..most + most / 4 + 2).saturating_sub(most / 4 + 1));
        }
        lengths.rotate_left(random.within(0..batch));

        if let Keys::Padded(room) = &mut variant.keys {
            *room = longest[1] + random.pick(&[0, 5, 200]);
        }
        let mut scenario = Self::new(draw_options(variant, random), random.pick(&choices), &lengths);
        scenario.content = random.pick(&[Content::Random, Content::Random, Content::Ramp, Content::NanNeighbours]);
        scenario.draw_mask_strides(random);
        let layouts = {
            use Layout::*;
            let odd = if odd_strides { Unaligned } else { HeadMajor };
            [TokenMajor, HeadMajor, BatchInside, Sliced, Spaced, Broadcast, odd, odd]
        };
        match random.within(0..4) {
            0 => scenario,
            1 => scenario.laid_out([(); 5].map(|()| random.pick(&layouts)), random),
            _ => scenario.laid_out([random.pick(&layouts); 5], random),
        }
    }

    /// Gives each tensor of [`Attention::extents`] its layout.
    pub fn laid_out(mut self, layouts: [Layout; 5], random: &mut Random) -> Self {
        let (extents, is_paged) = (self.descriptor.extents(), matches!(self.descriptor.keys, Keys::Paged { .. }));
        let fused_width = extents[..3].iter().map(|extent| extent.heads * extent.dim).sum::<usize>();
        let [queries, keys, values, output, log_sum_exp] = std::array::from_fn(|tensor| {
            let extent @ Extent { batch, tokens, heads, dim } = extents[tensor];
            let dense = extent.token_major();
            let nested = |head: usize, token_gap: usize, batch_gap: usize| {
                let token = heads * head + token_gap;
                Strides { batch: tokens * token + batch_gap, token, head }
            };
            match (layouts[tensor], tensor) {
                (Layout::TokenMajor, _) | (Layout::Broadcast, 3..) => dense,
                (Layout::HeadMajor, _) => extent.head_major(),
                (Layout::BatchInside, _) => Strides { batch: dense.token, token: batch * dense.token, head: dim },
                (Layout::Sliced, _) => nested(dim, fused_width, 0),
                (Layout::Spaced, _) => nested(dim.next_multiple_of(8) + 8, 16, 64),
                (Layout::Unaligned, _) => nested(dim + random.pick(&[0, 1, 2, 4]), random.pick(&[1, 2, 4]), 3),
                // Values that were all alike would hide every fault in the scores.
                (Layout::Broadcast, _) => match random.within(0..3) {
                    0 if !is_paged => Strides { batch: 0, ..dense },
                    1 if tensor < 2 => Strides { token: 0, ..dense },
                    _ => Strides { head: 0, ..dense },
                },
            }
        });
        self.descriptor.strides = Some(AttentionStrides { queries, keys, values, output, log_sum_exp });
        self
    }

    fn draw_mask_strides(&mut self, random: &mut Random) {
        let Attention { batch, heads, mask: Some(mask), .. } = &mut self.descriptor else { return };
        mask.covers = mask.covers.map(|covered| covered + random.pick(&[0, 0, 9]));
        let sizes = [*batch, *heads, mask.covers[0], mask.covers[1]];
        let inner_first = if random.within(0..8) == 0 { [2, 3, 1, 0] } else { [3, 2, 1, 0] };
        let (mut stride, padding) = (1, random.within(0..4));
        for axis in inner_first {
            let is_broadcast = random.within(0..[2, 2, 5, 8][axis]) == 0;
            mask.strides[axis] = if is_broadcast { 0 } else { stride };
            if !is_broadcast {
                let dense = stride * sizes[axis];
                stride = [dense, dense | 1, dense.next_multiple_of(16), dense.next_multiple_of(16)][padding];
            }
        }
    }

    /// Whether junk offsets may send any sequence's results to any row.
    pub fn is_lost(&self) -> bool {
        let Attention { queries, keys, .. } = self.descriptor;
        self.content == Content::Junk && (matches!(queries, Queries::Packed(_)) || matches!(keys, Keys::Packed(_)))
    }

    /// Whether a sequence's results mean nothing.
    pub fn is_spoiled(&self, sequence: usize) -> bool {
        sequence % 2 == 1 && matches!(self.content, Content::NanNeighbours | Content::Junk)
    }
}

/// Draws a value for each option that `variant` has. A causal window stays causal, and a positive scale positive.
fn draw_options(variant: Attention, random: &mut Random) -> Attention {
    let mut reach = |_| random.pick(&[0, 1, 17, 64, 100, 200, 1 << 31, usize::MAX]);
    let Window { before, after } = variant.window;
    let window =
        Window { before: before.map(&mut reach), after: if after == Some(0) { after } else { after.map(reach) } };
    let factors: &[f32] = if variant.score_scale() > 0.0 { &[1.0, 1.0, 0.4, 2.5] } else { &[1.0, 1.0, 0.0] };
    let factor = random.pick(factors);
    Attention {
        window,
        scale: if factor == 1.0 { variant.scale } else { Some(factor * variant.score_scale()) },
        corner: random.pick(&[Corner::TopLeft, Corner::BottomRight, Corner::BottomRight]),
        soft_cap: variant.soft_cap.map(|_| random.pick(&[1.5, 5.0, 50.0])),
        dropout: variant.dropout.map(|_| random.pick(&[0.1, 0.1, 0.3, 0.5, 0.9])),
        ..variant
    }
}

/// What a variant's name leaves out.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Attention { batch, queries, keys, heads, kv_heads, window, corner, .. } = self.descriptor;
        let (lengths, scale) = (&self.lengths[..batch.min(5)], self.descriptor.score_scale());
        write!(
            f,
            "{:?} batch={batch} {queries:?} {keys:?} lengths={lengths:?} heads={heads}/{kv_heads}",
            self.content
        )?;
        write!(f, " scale={scale} window={:?},{:?} {corner:?}", window.before, window.after)?;
        if let Some(cap) = self.descriptor.soft_cap {
            write!(f, " cap={cap}")?;
        }
        if let Some(chance) = self.descriptor.dropout {
            write!(f, " dropout={chance}")?;
        }
        if let Some(Mask { covers, strides, .. }) = self.descriptor.mask {
            write!(f, " mask={covers:?} by {strides:?}")?;
        }
        let strides = self.descriptor.tensor_strides().map(|Strides { batch, token, head }| [batch, token, head]);
        write!(f, " strides={strides:?}")
    }
}
