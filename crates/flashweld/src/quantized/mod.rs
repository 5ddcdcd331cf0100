//! Attention over 8- and 4-bit operands, which is made of the ops that quantize, dequantize and attend.

mod attention;
mod backward;
mod convert;
mod operands;
mod plan;
mod tensor;

pub use attention::{QuantizedAttention, QuantizedAttentionPlan};
pub use backward::{QuantizedBackward, QuantizedBackwardPlan};
pub use convert::{DequantizeTensor, QuantizeTensor};
pub use operands::Operand;
pub use plan::QuantizedPlan;
pub use tensor::{QuantizedParts, QuantizedTensor};

const OP: &str = "quantized attention";
