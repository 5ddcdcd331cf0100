//! Checks the tensors of a call, and describes it to flashweld.

use candle_core::{D, DType, Result, Shape, Tensor, bail};
use flashweld::{Attention, AttentionStrides, Dtype, Keys, Mask, MaskKind, Queries, Strides};

use super::{AttentionOptions, Sequences};
use crate::memory::readable;

/// An input besides the queries, keys and values that has a gradient.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Learned {
    Bias,
    Sinks,
}

/// The optional inputs, as tensors or as borrows of them.
#[derive(Default)]
pub(super) struct Extras<T> {
    pub query_offsets: T,
    pub key_offsets: T,
    pub key_lengths: T,
    pub page_table: T,
    pub mask: T,
    pub bias: T,
    pub slopes: T,
    pub sinks: T,
    pub seed: T,
}

/// A call whose tensors the kernels can read where they lie.
pub(super) struct Call {
    pub descriptor: Attention,
    pub inputs: [Tensor; 3],
    pub extras: Extras<Option<Tensor>>,
}

impl Call {
    pub fn new(inputs: [&Tensor; 3], options: &AttentionOptions) -> Result<Self> {
        let [q, k, v] = inputs;
        let dtype = match [q.dtype(), k.dtype(), v.dtype()] {
            [DType::F32, DType::F32, DType::F32] => Dtype::F32,
            [DType::F16, DType::F16, DType::F16] => Dtype::F16,
            [DType::BF16, DType::BF16, DType::BF16] => Dtype::BF16,
            types => bail!("attention: q, k and v must all be f32, f16 or bf16, not {types:?}"),
        };
        let (ranks, expected) = match options.sequences {
            Sequences::Batched => ([4, 4, 4], "[batch, token, head, dim]"),
            Sequences::Packed { .. } => ([3, 3, 3], "[token, head, dim]"),
            Sequences::Paged { .. } => ([3, 4, 4], "[token, head, dim], and then [page, token, head, dim]"),
        };
        let refuse = |problem: &str| bail!("attention: q, k and v are {:?}, but {problem}", inputs.map(Tensor::dims));
        if inputs.map(Tensor::rank) != ranks {
            return refuse(&format!("must be {expected}"));
        }
        let [[batch, queries, heads, qk_dim], [pages, keys, kv_heads, key_dim], value_sizes] =
            inputs.map(|tensor| four_axes(tensor.dims(), 1));
        if key_dim != qk_dim {
            return refuse("a query and a key must have the same dimensions");
        }
        if value_sizes[..3] != [pages, keys, kv_heads] {
            return refuse("k and v may differ only in their last axis");
        }

        let (check, mut extras) = (Checker(q), Extras::default());
        let (batch, queries, keys) = match &options.sequences {
            Sequences::Batched if batch != pages => return refuse("must have the same batch"),
            Sequences::Batched => (batch, Queries::Each(queries), Keys::Each(keys)),
            Sequences::Packed { query_offsets, key_offsets } => {
                let batch = sequences_of(query_offsets)?;
                extras.query_offsets = check.integers("query offsets", query_offsets, &[batch + 1])?;
                extras.key_offsets = check.integers("key offsets", key_offsets, &[batch + 1])?;
                (batch, Queries::Packed(queries), Keys::Packed(keys))
            }
            Sequences::Paged { query_offsets, key_lengths, page_table } => {
                let (batch, table_width) = (sequences_of(query_offsets)?, page_table.dim(D::Minus1)?);
                extras.query_offsets = check.integers("query offsets", query_offsets, &[batch + 1])?;
                extras.key_lengths = check.integers("key lengths", key_lengths, &[batch])?;
                extras.page_table = check.integers("page numbers", page_table, &[batch, table_width])?;
                (batch, Queries::Packed(queries), Keys::Paged { pages, page_tokens: keys, table_width })
            }
        };
        if let Some(slopes) = &options.alibi_slopes {
            if slopes.track_op() {
                bail!("attention: ALiBi's slopes have no gradient, so detach them");
            }
            extras.slopes = check.dense("slopes", &slopes.to_dtype(DType::F32)?, &[heads])?;
        }
        if let Some(sinks) = &options.sinks {
            extras.sinks = check.dense("sinks", &sinks.to_dtype(DType::F32)?, &[heads])?;
        }
        if let Some(dropout) = options.dropout {
            extras.seed = Some(Tensor::new(&[dropout.seed as u32, (dropout.seed >> 32) as u32], q.device())?);
        }
        let mask = match (&options.mask, queries, keys) {
            (None, ..) => None,
            (Some(mask), Queries::Each(queries), Keys::Each(keys)) => {
                let (kind, tensor) = check.mask(mask, [batch, heads, queries, keys])?;
                let strides = four_axes(tensor.stride(), 0);
                *if kind == MaskKind::Boolean { &mut extras.mask } else { &mut extras.bias } = Some(tensor);
                Some(Mask { kind, covers: [queries, keys], strides })
            }
            _ => bail!("attention: a mask needs `Sequences::Batched`"),
        };

        let inputs = [check.rows("q", q)?, check.rows("k", k)?, check.rows("v", v)?];
        let descriptor = Attention {
            queries,
            keys,
            kv_heads,
            v_dim: value_sizes[3],
            scale: options.scale,
            window: options.window,
            corner: options.corner,
            soft_cap: options.soft_cap,
            alibi: extras.slopes.is_some(),
            sinks: extras.sinks.is_some(),
            mask,
            dropout: options.dropout.map(|dropout| dropout.chance),
            ..Attention::new(dtype, batch, [0, 0], heads, qk_dim)
        };
        let [queries, keys, values] = inputs.each_ref().map(strides_of);
        let [.., output, log_sum_exp] = descriptor.tensor_strides();
        let mut call = Self { descriptor, inputs, extras };
        call.descriptor.strides = Some(AttentionStrides { queries, keys, values, output, log_sum_exp });
        call.descriptor.log_sum_exp = call.inputs.iter().any(Tensor::track_op) || call.learned().next().is_some();
        Ok(call)
    }

    /// Whether there is no query, or no key.
    pub fn is_empty(&self) -> bool {
        let [queries, keys, ..] = self.descriptor.extents();
        [self.descriptor.batch, queries.tokens, keys.batch, self.descriptor.most_keys()].contains(&0)
    }

    /// Whether tokens can lie outside every sequence, where no kernel writes.
    pub fn is_packed(&self) -> bool {
        matches!(self.descriptor.queries, Queries::Packed(_))
    }

    pub fn output_shape(&self) -> Shape {
        let mut sizes = self.inputs[0].dims().to_vec();
        sizes.pop();
        sizes.push(self.descriptor.v_dim);
        sizes.into()
    }

    /// The optional inputs that autograd follows.
    pub fn learned(&self) -> impl Iterator<Item = (Learned, &Tensor)> {
        [(Learned::Bias, &self.extras.bias), (Learned::Sinks, &self.extras.sinks)]
            .into_iter()
            .filter_map(|(learned, tensor)| Some((learned, tensor.as_ref().filter(|tensor| tensor.track_op())?)))
    }
}

/// Brings each tensor to the form that the kernels read, beside the queries that it holds.
pub(super) struct Checker<'a>(pub &'a Tensor);

impl Checker<'_> {
    fn readable(&self, name: &str, tensor: &Tensor, laid_out: bool) -> Result<Tensor> {
        if !tensor.device().same_device(self.0.device()) {
            bail!("attention: q is on {:?}, and {name} on {:?}", self.0.device(), tensor.device());
        }
        readable(tensor, laid_out)
    }

    pub fn rows(&self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        self.readable(name, tensor, tensor.dim(D::Minus1)? == 1 || tensor.stride().last() == Some(&1))
    }

    fn dense(&self, name: &str, tensor: &Tensor, sizes: &[usize]) -> Result<Option<Tensor>> {
        if tensor.dims() != sizes {
            bail!("attention: the {name} are {:?}, but must be {sizes:?}", tensor.dims());
        }
        self.readable(name, tensor, tensor.is_contiguous()).map(Some)
    }

    fn integers(&self, name: &str, tensor: &Tensor, sizes: &[usize]) -> Result<Option<Tensor>> {
        if !matches!(tensor.dtype(), DType::U32 | DType::I32) {
            bail!("attention: the {name} must be U32 or I32, not {:?}", tensor.dtype());
        }
        self.dense(name, tensor, sizes)
    }

    fn mask(&self, mask: &Tensor, sizes: [usize; 4]) -> Result<(MaskKind, Tensor)> {
        let (kind, mask) = match mask.dtype() {
            DType::U8 => (MaskKind::Boolean, mask.detach()),
            dtype if dtype.is_float() => (MaskKind::Bias, mask.to_dtype(self.0.dtype())?),
            dtype => bail!("attention: a mask must be U8 or floats, not {dtype:?}"),
        };
        match self.readable("the mask", &mask, true)?.broadcast_as(&sizes) {
            Ok(mask) => Ok((kind, mask)),
            Err(_) => bail!("attention: a mask of {:?} does not broadcast to {sizes:?}", mask.dims()),
        }
    }
}

fn sequences_of(offsets: &Tensor) -> Result<usize> {
    match offsets.dims() {
        &[entries] if entries > 0 => Ok(entries - 1),
        sizes => bail!("attention: the query offsets are {sizes:?}, but must be [batch + 1]"),
    }
}

/// The sizes or strides of a tensor, with `batch` first if it is packed.
fn four_axes(values: &[usize], batch: usize) -> [usize; 4] {
    let mut axes = [batch; 4];
    axes[4 - values.len()..].copy_from_slice(values);
    axes
}

pub(super) fn strides_of(tensor: &Tensor) -> Strides {
    let [batch, token, head, _] = four_axes(tensor.stride(), 0);
    Strides { batch, token, head }
}
