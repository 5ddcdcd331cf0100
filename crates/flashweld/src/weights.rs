use flashweld_core::{RowOrder, op::Epilogue, operand::Role, pack, require, rope_turns};

use crate::{Buffer, Device, Error, Matrix, MatrixShape, QkvEpilogue, Result, Stream, plan::Binder};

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
        let memory = device.charge(shape.packed_bytes(), || device.backend.upload_matrix(matrix, order))?;
        Ok(Self { shape, order, packed: Buffer::wrap(device, memory, shape.packed_bytes()) })
    }

    /// Repacks a matrix into [`MatrixShape::packed_bytes`] of host memory, for a framework that keeps its own tensors.
    /// The layout is the same on every device.
    pub fn pack(matrix: Matrix<'_>, packed: &mut [u8]) -> Result<()> {
        pack_in_order(matrix, RowOrder::Natural, packed)
    }

    /// Wraps what [`Weights::pack`] wrote, once it is on a device.
    pub fn from_packed(shape: MatrixShape, packed: Buffer<u8>) -> Result<Self> {
        require_packed(shape, packed.len())?;
        Ok(Self { shape, order: RowOrder::Natural, packed })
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

fn require_packed(shape: MatrixShape, actual: usize) -> Result<()> {
    shape.validate("weights")?;
    let expected = shape.packed_bytes();
    if actual != expected {
        return Err(Error::Length { op: "weights", operand: "packed", expected, actual });
    }
    Ok(())
}

fn pack_in_order(matrix: Matrix<'_>, order: RowOrder, packed: &mut [u8]) -> Result<()> {
    require_packed(matrix.shape(), packed.len())?;
    packed.fill(0);
    pack(matrix, order, packed);
    Ok(())
}

fn validate_qkv(matrices: [Matrix<'_>; 3], epilogue: &QkvEpilogue) -> Result<()> {
    Epilogue::Qkv(*epilogue).validate("QKV", epilogue.sequence_tokens, &matrices.map(|matrix| matrix.shape().rows))
}

/// The Q, K and V matrices of one layer, packed for [`crate::Qkv`]: rows that RoPE rotates together lie together.
pub struct QkvWeights([Weights; 3]);

impl QkvWeights {
    /// Repacks Q, K and V, as their file holds them, for plans with the heads and RoPE of `epilogue`.
    pub fn new(device: &Device, matrices: [Matrix<'_>; 3], epilogue: &QkvEpilogue) -> Result<Self> {
        validate_qkv(matrices, epilogue)?;
        let weights = |index: usize| Weights::ordered(device, matrices[index], epilogue.row_order(index));
        Ok(Self([weights(0)?, weights(1)?, weights(2)?]))
    }

    /// Repacks them into host memory, as [`Weights::pack`] does.
    pub fn pack(matrices: [Matrix<'_>; 3], epilogue: &QkvEpilogue, packed: [&mut [u8]; 3]) -> Result<()> {
        validate_qkv(matrices, epilogue)?;
        (0..)
            .zip(packed)
            .try_for_each(|(index, bytes)| pack_in_order(matrices[index], epilogue.row_order(index), bytes))
    }

    /// Joins what [`QkvWeights::pack`] wrote for this `epilogue`, each wrapped by [`Weights::from_packed`].
    pub fn from_packed(mut weights: [Weights; 3], epilogue: &QkvEpilogue) -> Self {
        (0..).zip(&mut weights).for_each(|(index, weights)| weights.order = epilogue.row_order(index));
        Self(weights)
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
        Buffer::from_slice(device, &Self::turns(radians_per_position)?).map(Self)
    }

    /// The same angles as the kernels read them, for a framework that keeps its own tensors.
    pub fn turns(radians_per_position: &[f64]) -> Result<Vec<u32>> {
        if let Some(pair) = radians_per_position.iter().position(|frequency| !frequency.is_finite()) {
            require!("RoPE", false, "frequency {pair} is {}", radians_per_position[pair]);
        }
        Ok(radians_per_position.iter().copied().map(rope_turns).collect())
    }

    /// Wraps what [`RopeFrequencies::turns`] gave, once it is on a device.
    pub fn from_turns(turns: Buffer<u32>) -> Self {
        Self(turns)
    }
}
