//! The sizes and the strides of a tensor of heads.

/// Where the rows of a tensor start, in elements. The dimensions of a head are always adjacent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Strides {
    /// From one sequence to the next, or from one page to the next. Packed tensors ignore it.
    pub batch: usize,
    /// From one token to the next.
    pub token: usize,
    /// From one head to the next.
    pub head: usize,
}

/// The sizes of a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The sequences, or the pages. It is 1 for a packed tensor.
    pub batch: usize,
    /// The tokens of each.
    pub tokens: usize,
    /// The heads.
    pub heads: usize,
    /// The elements of a head.
    pub dim: usize,
}

impl Extent {
    /// The strides of a contiguous `[batch, token, head, dim]` tensor, as flash-attn takes them.
    pub const fn token_major(self) -> Strides {
        let token = self.heads.saturating_mul(self.dim);
        Strides { batch: self.tokens.saturating_mul(token), token, head: self.dim }
    }

    /// The strides of a contiguous `[batch, head, token, dim]` tensor, as PyTorch takes them.
    pub const fn head_major(self) -> Strides {
        let head = self.tokens.saturating_mul(self.dim);
        Strides { batch: self.heads.saturating_mul(head), token: self.dim, head }
    }

    /// The elements from the first to the last of a tensor with these strides.
    pub fn span(self, strides: Strides) -> usize {
        span(self.axes(strides), self.dim)
    }

    /// The size and the stride of the batch, token and head axes.
    pub const fn axes(self, strides: Strides) -> [(usize, usize); 3] {
        [(self.batch, strides.batch), (self.tokens, strides.token), (self.heads, strides.head)]
    }

    /// Whether each axis steps over all of the smaller ones, so that no element has two indices.
    pub(crate) fn is_disjoint(self, strides: Strides) -> bool {
        let mut axes = self.axes(strides);
        axes.sort_by_key(|&(_, stride)| stride);
        (0..3).all(|index| axes[index].0 == 1 || axes[index].1 >= span(axes[..index].iter().copied(), self.dim))
    }
}

/// The elements from the first to the last, over axes of these sizes and strides, and rows of `row`.
pub(super) fn span(axes: impl IntoIterator<Item = (usize, usize)>, row: usize) -> usize {
    axes.into_iter()
        .fold(row, |span, (size, stride)| span.saturating_add(size.saturating_sub(1).saturating_mul(stride)))
}
