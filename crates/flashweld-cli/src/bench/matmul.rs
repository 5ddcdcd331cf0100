//! `flashweld bench matmul`.

use anyhow::Context;
use flashweld::{Device, InputForm, Matmul, MatmulKernel, MatrixShape, Plan, WeightType, Weights};
use flashweld_check::{
    Approx, Rig,
    data::{Activations, HostMatrix},
};
use serde_json::json;

use super::{
    meter::{Meter, ProjectionOptions, Work, checked_stride, plan_all, require_size, rotated, time},
    unfused::UnfusedPlans,
};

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
    options: ProjectionOptions,
}

struct Plans {
    fused: Plan<Matmul>,
    /// Float weights have nothing to unfuse.
    unfused: Option<UnfusedPlans>,
    naive: Option<Plan<Matmul>>,
}

pub fn run(device: &Device, args: &Args) -> anyhow::Result<()> {
    let ProjectionOptions { ref tokens, kernel, no_baselines, json } = args.options;
    let mut descriptors = Vec::new();
    for &weight_type in &args.types {
        for &rows in &args.rows {
            for &columns in &args.columns {
                let shape = MatrixShape::new(weight_type, rows, columns);
                descriptors.extend(tokens.iter().map(|&n| Matmul { kernel: kernel.into(), ..Matmul::new(shape, n) }));
            }
        }
    }
    let plans = plan_all(&descriptors, |&descriptor| {
        let Matmul { weights, tokens, input, kernel, .. } = descriptor;
        let unfused = || UnfusedPlans::new(device, &[weights], tokens, input, kernel);
        let naive = || Matmul { kernel: MatmulKernel::Naive, ..descriptor }.plan(device);
        Ok(Plans {
            fused: descriptor.plan(device)?,
            unfused: (!no_baselines && weights.weight_type.is_quantized()).then(unfused).transpose()?,
            naive: (!no_baselines).then(naive).transpose()?,
        })
    })?;
    descriptors.iter().try_for_each(|descriptor| require_size(descriptor.weights.file_bytes()))?;

    let (meter, mut rig) = (Meter::new(device, json)?, Rig::aligned(device, 0)?);
    for same_matrix in plans.chunks(tokens.len()) {
        let shape = same_matrix[0].fused.descriptor().weights;
        let matrix = HostMatrix::random(shape, &mut rig.random);
        let copies = rotated(shape.file_bytes(), |_| matrix.upload(device))?;
        for plans in same_matrix {
            measure(&meter, &mut rig, plans, &matrix, &copies).with_context(|| format!("matmul of {shape}"))?;
        }
    }
    Ok(())
}

fn measure(meter: &Meter, rig: &mut Rig, plans: &Plans, matrix: &HostMatrix, copies: &[Weights]) -> anyhow::Result<()> {
    let Matmul { weights: shape, tokens, .. } = *plans.fused.descriptor();
    let MatrixShape { weight_type, rows, columns } = shape;
    let work = Work {
        label: format!("matmul {shape}, n={tokens}"),
        fields: json!({
            "op": "matmul", "type": weight_type.to_string(), "rows": rows, "columns": columns, "tokens": tokens,
            "kernel": plans.fused.explain(),
        }),
        bytes: shape.file_bytes(),
        operations: 2 * rows * columns * tokens,
    };
    let host_input = Activations::random(InputForm::Float, tokens, columns, &mut rig.random);
    let (rig, stream, stride) = (&*rig, &rig.stream, checked_stride(rows));
    let (input, expected) = (host_input.upload(rig)?, host_input.product(matrix, stride));
    let one_launch = |way: &str, plan: &Plan<Matmul>, expected: &[Approx]| -> anyhow::Result<f64> {
        let (mut output, mut workspace) = (rig.output(expected.len())?, rig.workspace(plan.workspace_bytes())?);
        let seconds = time(stream, copies, |weights| {
            plan.run(stream, weights, input.input(), output.view_mut(), &mut workspace)
        })?;
        rig.expect(way, &output, expected)?;
        Ok(seconds)
    };

    let fused = one_launch("fused", &plans.fused, &expected)?;
    meter.report(&work, "fused", fused, None)?;
    if let Some(plans) = &plans.unfused {
        let mut unfused = plans.with_buffers(rig)?;
        let seconds = time(stream, copies, |weights| unfused.run(stream, std::slice::from_ref(weights), &input))?;
        rig.expect("unfused", &unfused.products[0], &expected)?;
        meter.report(&work, "unfused", seconds, Some(fused))?;
    }
    if let Some(plan) = &plans.naive {
        let seconds = one_launch("naive", plan, &host_input.float_product(matrix, stride))?;
        meter.report(&work, "naive", seconds, Some(fused))?;
    }
    Ok(())
}
