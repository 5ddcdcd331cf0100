//! The public ops. Each is a descriptor, whose plan has a `run`.

mod activations;
mod attention;
mod backward;
mod decode_attention;
mod gate_up;
mod matmul;
mod pages;
mod qkv;
mod scan;
mod tokens;

pub use activations::{Cast, Input, Quantize, RmsNorm};
pub(crate) use attention::require_dtype;
pub use attention::{AttentionExtras, AttentionViews, MergeAttention, attention};
pub use backward::BackwardViews;
pub use decode_attention::{DecodeAttention, PagedKv, Pools};
pub use gate_up::{Gate, GateUp};
pub use matmul::{Matmul, matmul};
pub use pages::{Recode, Transform};
pub use qkv::{KvOutput, Qkv, QkvViews, RopeCache};
pub use scan::Scan;
pub use tokens::{Embed, Sample};
