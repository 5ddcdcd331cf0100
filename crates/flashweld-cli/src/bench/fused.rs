//! `flashweld bench fused`.

use flashweld::{GateUp, Heads, InputForm, KvFormat, MatrixShape, Qkv, QkvEpilogue, Rope, RopePairing, WeightType};

use super::projections::{self, Options};
use crate::device;

const NORMED: InputForm = InputForm::Normed { epsilon: 1e-6 };

#[derive(clap::Args)]
pub struct Args {
    /// The weight types.
    #[arg(long = "type", value_delimiter = ',', default_value = "q4_0", value_name = "TYPE,…")]
    types: Vec<WeightType>,
    /// The width of the input.
    #[arg(long, default_value_t = 3584, value_name = "N")]
    hidden: usize,
    /// The query heads.
    #[arg(long, default_value_t = 28, value_name = "N")]
    heads: usize,
    /// The key and value heads.
    #[arg(long, default_value_t = 4, value_name = "N")]
    kv_heads: usize,
    /// The elements of a head.
    #[arg(long, default_value_t = 128, value_name = "N")]
    head_dim: usize,
    /// The rows of the gate matrix, and of the up matrix.
    #[arg(long, default_value_t = 18944, value_name = "N")]
    feed_forward: usize,
    #[command(flatten)]
    options: Options,
}

pub fn run(device: &device::Options, args: &Args) -> anyhow::Result<()> {
    let heads = Heads { query: args.heads, kv: args.kv_heads, dim: args.head_dim };
    heads.validate("QKV")?;
    let rope = Some(Rope { pairing: RopePairing::Halves, rotary_dim: heads.dim });
    let epilogue = QkvEpilogue { heads, bias: true, rope, cache: Some(KvFormat::F16), sequence_tokens: 1 };
    let layers = |&weight_type| {
        let matrix = |rows| MatrixShape::new(weight_type, rows, args.hidden);
        let qkv = Qkv { input: NORMED, ..Qkv::new(heads.widths().map(matrix), 1, epilogue) };
        [qkv.into(), GateUp { input: NORMED, ..GateUp::new([matrix(args.feed_forward); 2], 1) }.into()]
    };
    projections::run(device, "fused", &args.types.iter().flat_map(layers).collect::<Vec<_>>(), &args.options)
}
