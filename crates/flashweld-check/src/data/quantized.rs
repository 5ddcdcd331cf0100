//! A [`QuantizedTensor`] on the host.

use flashweld::{Buffer, Extent, Granularity, Precision, QuantizedParts, QuantizedShape, QuantizedTensor};

use super::Random;
use crate::{Element, Failure, Rig};

/// The arrays of a quantized tensor. One that the strategy does not use is empty.
pub(crate) struct HostQuantized {
    pub shape: QuantizedShape,
    codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<f32>,
    pub means: Vec<f32>,
}

impl HostQuantized {
    /// What a quantizer must overwrite.
    pub fn poisoned(shape: QuantizedShape) -> Self {
        let [scales, zero_points, means] =
            [shape.scales(), shape.zero_points(), shape.means()].map(|len| vec![f32::POISON; len]);
        Self { shape, codes: vec![0x99; shape.code_bytes()], scales, zero_points, means }
    }

    /// Any codes, the smallest too, and scales of either sign, which stand for elements whose size is about 1.
    pub fn random(shape: QuantizedShape, random: &mut Random) -> Self {
        let (mut tensor, largest) = (Self::poisoned(shape), shape.strategy.precision.largest() as f32);
        random.fill(&mut tensor.codes);
        tensor.scales.fill_with(|| 2.0 * random.factor() / largest);
        tensor.zero_points.fill_with(|| random.bell() * largest / 4.0);
        tensor.means.fill_with(|| random.bell());
        tensor
    }

    pub fn upload(&self, rig: &Rig) -> Result<QuantizedTensor, Failure> {
        let floats = |part: &[f32]| Buffer::from_slice(rig.device(), part);
        let optional = |part: &[f32]| (!part.is_empty()).then(|| floats(part)).transpose();
        let parts = QuantizedParts {
            codes: Buffer::from_slice(rig.device(), &self.codes)?,
            scales: floats(&self.scales)?,
            zero_points: optional(&self.zero_points)?,
            means: optional(&self.means)?,
        };
        Ok(QuantizedTensor::from_parts(self.shape, parts)?)
    }

    pub fn download(rig: &Rig, tensor: &QuantizedTensor) -> Result<Self, Failure> {
        let QuantizedParts { codes, scales, zero_points, means } = tensor.parts();
        let optional =
            |part: &Option<Buffer<f32>>| part.as_ref().map_or(Ok(Vec::new()), |at| rig.stream.to_vec(at.view()));
        Ok(Self {
            shape: tensor.shape(),
            codes: rig.stream.to_vec(codes.view())?,
            scales: rig.stream.to_vec(scales.view())?,
            zero_points: optional(zero_points)?,
            means: optional(means)?,
        })
    }

    /// The batch entry, the token and the head of a row.
    pub fn place(&self, row: usize) -> [usize; 3] {
        let Extent { tokens, heads, .. } = self.shape.extent;
        [row / heads / tokens, row / heads % tokens, row % heads]
    }

    /// The index of a row's block, among blocks of this many tokens of a head.
    fn block(&self, row: usize, each: usize) -> usize {
        let ([batch, token, head], Extent { tokens, heads, .. }) = (self.place(row), self.shape.extent);
        (batch * tokens.div_ceil(each) + token / each) * heads + head
    }

    /// The index of a row's scale and zero point.
    pub fn group(&self, row: usize) -> usize {
        match self.shape.strategy.granularity {
            Granularity::Tensor => 0,
            Granularity::Row => row,
            Granularity::Block(each) => self.block(row, each),
        }
    }

    /// The index of an element's mean, if it has one.
    pub fn mean_index(&self, row: usize, dim: usize) -> Option<usize> {
        self.shape.strategy.centring.map(|each| self.block(row, each) * self.shape.extent.dim + dim)
    }

    /// The scale and the zero point of a row.
    pub fn grid(&self, row: usize) -> [f64; 2] {
        let group = self.group(row);
        [self.scales[group], self.zero_points.get(group).copied().unwrap_or(0.0)].map(f64::from)
    }

    /// The code and the mean of each element of a row.
    pub fn elements(&self, row: usize) -> impl Iterator<Item = [f64; 2]> {
        let (dim, means) = (self.shape.extent.dim, self.mean_index(row, 0).map(|start| &self.means[start..]));
        (0..dim).map(move |at| {
            let code = match (self.shape.strategy.precision, row * dim + at) {
                (Precision::Int8, index) => self.codes[index].cast_signed(),
                (Precision::Int4, index) => (self.codes[index / 2] << (4 - index % 2 * 4)).cast_signed() >> 4,
            };
            [code.into(), means.map_or(0.0, |means| means[at].into())]
        })
    }

    /// What each element of a row stands for before any rotation is undone, with the sum of its terms' sizes.
    pub fn decode(&self, row: usize) -> impl Iterator<Item = [f64; 2]> {
        let [scale, zero] = self.grid(row);
        self.elements(row).map(move |[code, mean]| {
            [scale * (code - zero) + mean, scale.abs() * (code.abs() + zero.abs()) + mean.abs()]
        })
    }
}
