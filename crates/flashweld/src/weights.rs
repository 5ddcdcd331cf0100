use flashweld_core::{RowOrder, op::Epilogue, operand::Role, pack, require, rope_turns};

use crate::{Buffer, Device, Matrix, MatrixShape, QkvEpilogue, Result, Stream, plan::Binder};

/// A weight matrix on a device, repacked without loss into the layout that the kernels read.
pub struct Weights {
    shape: MatrixShape,
    order: RowOrder,
    packed: Buffer<u8>,
}

impl Weights {
    /// Repacks a matrix on all cores and uploads it.
    pub fn new(device: &Device, matrix: Matrix<'_>) -> Result<Self> {
        Self::ordered(device, matrix, RowOrder::Natural)
    }

    fn ordered(device: &Device, matrix: Matrix<'_>, order: RowOrder) -> Result<Self> {
        let shape = matrix.shape();
        let memory = device.backend.upload_matrix(shape, &mut |bytes| pack(matrix, order, bytes))?;
        Ok(Self { shape, order, packed: Buffer::wrap(device, memory, shape.packed_bytes()) })
    }

    /// Enqueues a copy within the device, which is much faster than repacking again.
    pub fn duplicate(&self, stream: &Stream) -> Result<Self> {
        let mut packed = Buffer::zeros(stream.device(), self.packed.len())?;
        stream.copy(self.packed.view(), packed.view_mut())?;
        Ok(Self { packed, ..*self })
    }

    /// The type and size.
    pub fn shape(&self) -> MatrixShape {
        self.shape
    }

    /// Adds these weights as matrix `index` of a call that was planned for `shape`.
    pub(crate) fn bind(&self, binder: &mut Binder<'_>, index: u8, shape: MatrixShape) -> Result<()> {
        let role = Role::Matrix(index);
        if self.shape != shape {
            return Err(binder.refuse(role, format!("is {}, but the plan is for {shape}", self.shape)));
        }
        binder.add(role, self.packed.view()).map(drop)
    }
}

/// The Q, K and V matrices of one layer, packed for [`crate::Qkv`]: rows that RoPE rotates together lie together.
pub struct QkvWeights([Weights; 3]);

impl QkvWeights {
    /// Repacks Q, K and V, as their file holds them, for plans with the heads and RoPE of `epilogue`.
    pub fn new(device: &Device, matrices: [Matrix<'_>; 3], epilogue: &QkvEpilogue) -> Result<Self> {
        Epilogue::Qkv(*epilogue).validate(
            "QKV",
            epilogue.sequence_tokens,
            &matrices.map(|matrix| matrix.shape().rows),
        )?;
        let weights = |index: usize| Weights::ordered(device, matrices[index], epilogue.row_order(index));
        Ok(Self([weights(0)?, weights(1)?, weights(2)?]))
    }

    /// Enqueues a copy within the device, which is much faster than repacking again.
    pub fn duplicate(&self, stream: &Stream) -> Result<Self> {
        let [q, k, v] = self.0.each_ref().map(|weights| weights.duplicate(stream));
        Ok(Self([q?, k?, v?]))
    }

    /// The types and sizes of Q, K and V.
    pub fn shapes(&self) -> [MatrixShape; 3] {
        self.0.each_ref().map(Weights::shape)
    }

    pub(crate) fn bind(&self, binder: &mut Binder<'_>, shapes: [MatrixShape; 3], epilogue: &QkvEpilogue) -> Result<()> {
        let (packed, planned) = (self.0[0].order, epilogue.row_order(0));
        if packed != planned {
            let reason = format!("was packed for another RoPE ({packed:?}) than the plan's ({planned:?})");
            return Err(binder.refuse(Role::Matrix(0), reason));
        }
        (0..).zip(&self.0).zip(shapes).try_for_each(|((index, weights), shape)| weights.bind(binder, index, shape))
    }
}

/// The frequency of each pair that RoPE rotates, on a device.
pub struct RopeFrequencies(pub(crate) Buffer<u32>);

impl RopeFrequencies {
    /// Uploads angles per position, in radians: [`crate::Rope::frequencies`], scaled as the model asks.
    pub fn new(device: &Device, radians_per_position: &[f64]) -> Result<Self> {
        if let Some(pair) = radians_per_position.iter().position(|frequency| !frequency.is_finite()) {
            require!("RoPE", false, "frequency {pair} is {}", radians_per_position[pair]);
        }
        let turns: Vec<u32> = radians_per_position.iter().copied().map(rope_turns).collect();
        Buffer::from_slice(device, &turns).map(Self)
    }
}
