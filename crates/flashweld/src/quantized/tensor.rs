use flashweld_core::operand::{QuantizedPart, Role};

use crate::{Buffer, Device, Error, QuantizedShape, Result, View, plan::Binder};

const OP: &str = "quantized tensor";
const PARTS: [QuantizedPart; 4] =
    [QuantizedPart::Codes, QuantizedPart::Scales, QuantizedPart::ZeroPoints, QuantizedPart::Means];

/// The arrays of a quantized tensor, laid out as [`QuantizedShape`] says.
pub struct QuantizedParts {
    /// Two's-complement codes.
    pub codes: Buffer<u8>,
    /// The scales.
    pub scales: Buffer<f32>,
    /// The zero points, exactly when the strategy is asymmetric.
    pub zero_points: Option<Buffer<f32>>,
    /// The means, exactly when the strategy centres.
    pub means: Option<Buffer<f32>>,
}

/// Codes with their scales, zero points and means, and the shape and strategy that give them their meaning. A plan for
/// any other shape or strategy refuses it.
pub struct QuantizedTensor {
    shape: QuantizedShape,
    parts: QuantizedParts,
}

impl QuantizedTensor {
    /// Allocates a tensor of zeros, for [`crate::QuantizeTensor`] to fill.
    pub fn zeros(device: &Device, shape: QuantizedShape) -> Result<Self> {
        shape.validate()?;
        let optional = |len| (len > 0).then(|| Buffer::zeros(device, len)).transpose();
        let parts = QuantizedParts {
            codes: Buffer::zeros(device, shape.code_bytes())?,
            scales: Buffer::zeros(device, shape.scales())?,
            zero_points: optional(shape.zero_points())?,
            means: optional(shape.means())?,
        };
        Ok(Self { shape, parts })
    }

    /// Wraps arrays that were quantized elsewhere, once their lengths suit the shape.
    pub fn from_parts(shape: QuantizedShape, parts: QuantizedParts) -> Result<Self> {
        shape.validate()?;
        let optional = |part: &Option<Buffer<f32>>| part.as_ref().map(Buffer::len);
        let given =
            [Some(parts.codes.len()), Some(parts.scales.len()), optional(&parts.zero_points), optional(&parts.means)];
        let needed = [shape.code_bytes(), shape.scales(), shape.zero_points(), shape.means()];
        for ((part, given), expected) in PARTS.into_iter().zip(given).zip(needed) {
            let operand = Role::Quantized(0, part).name();
            let reason = match (given, expected) {
                (Some(_), 0) => "were given, but the strategy has no use for them",
                (None, 1..) => "are missing, and the strategy needs them",
                (Some(actual), _) if actual != expected => {
                    return Err(Error::Length { op: OP, operand, expected, actual });
                }
                _ => continue,
            };
            return Err(Error::Operand { op: OP, operand, reason: reason.into() });
        }
        Ok(Self { shape, parts })
    }

    /// Its sizes and its strategy.
    pub fn shape(&self) -> QuantizedShape {
        self.shape
    }

    /// Its arrays, to be read.
    pub fn parts(&self) -> &QuantizedParts {
        &self.parts
    }

    /// Gives its arrays back.
    pub fn into_parts(self) -> QuantizedParts {
        self.parts
    }

    /// Its arrays, if it has the shape that a plan is for.
    pub(super) fn views_as(
        &self,
        shape: QuantizedShape,
        op: &'static str,
        operand: &'static str,
    ) -> Result<PartViews<'_>> {
        if self.shape != shape {
            let reason = format!("is {:?}, but the plan is for {shape:?}", self.shape);
            return Err(Error::Operand { op, operand, reason });
        }
        let QuantizedParts { codes, scales, zero_points, means } = &self.parts;
        let [scales, zero_points, means] =
            [Some(scales), zero_points.as_ref(), means.as_ref()].map(|part| part.map(|part| part.view().cast()));
        Ok(PartViews([Some(codes.view()), scales, zero_points, means]))
    }
}

/// The bytes of those [`PARTS`] that a tensor has, in its own buffers or in a workspace.
#[derive(Clone, Copy)]
pub(super) struct PartViews<'a>(pub [Option<View<'a, u8>>; 4]);

impl PartViews<'_> {
    /// Adds them as the op's quantized tensor `index`.
    pub fn bind(self, binder: &mut Binder<'_>, index: u8) -> Result<()> {
        for (part, view) in PARTS.into_iter().zip(self.0) {
            binder.add_some(Role::Quantized(index, part), view)?;
        }
        Ok(())
    }
}
