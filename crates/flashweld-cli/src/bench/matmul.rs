//! `flashweld bench matmul`.

use flashweld::{Matmul, MatrixShape, WeightType};

use super::projections::{self, Options};
use crate::device;

#[derive(clap::Args)]
pub struct Args {
    /// The weight types.
    #[arg(long = "type", value_delimiter = ',', default_value = "q4_0", value_name = "TYPE,…")]
    types: Vec<WeightType>,
    /// The outputs of the matrix.
    #[arg(long, value_delimiter = ',', default_value = "4096", value_name = "N,…")]
    rows: Vec<usize>,
    /// The inputs of the matrix.
    #[arg(long, value_delimiter = ',', default_value = "14336", value_name = "N,…")]
    columns: Vec<usize>,
    #[command(flatten)]
    options: Options,
}

pub fn run(device: &device::Options, args: &Args) -> anyhow::Result<()> {
    let mut layers = Vec::new();
    for &weight_type in &args.types {
        for &rows in &args.rows {
            let layer = |&columns| Matmul::new(MatrixShape::new(weight_type, rows, columns), 1).into();
            layers.extend(args.columns.iter().map(layer));
        }
    }
    projections::run(device, "matmul", &layers, &args.options)
}
