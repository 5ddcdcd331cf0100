use flashweld::{Cast, Plan, bf16, f16};

use crate::{Approx, Case, Failure, Float, Rig};

/// Ties of both types, each way, then subnormal f16s, the largest f16 and what overflows it.
const EDGES: [f32; 12] = [
    1.0 + 1.0 / 2048.0,
    1.0 + 3.0 / 2048.0,
    1.0 + 1.0 / 256.0,
    1.0 + 3.0 / 256.0,
    0.0,
    1e-30,
    -3e-6,
    65_504.0,
    -70_000.0,
    1e30,
    f32::INFINITY,
    f32::NAN,
];

pub(super) fn cases() -> Vec<Case> {
    vec![
        case::<f32, f16>(100_001),
        case::<f32, f16>(1),
        case::<f32, bf16>(4096),
        case::<f16, f32>(1003),
        case::<bf16, f32>(70_000),
    ]
}

fn case<From: Float, To: Float>(elements: usize) -> Case {
    let descriptor = Cast { elements, from: From::DTYPE, to: To::DTYPE };
    let name = format!("cast {:?} to {:?} elements={elements}", descriptor.from, descriptor.to).to_lowercase();
    Case::new(name, move |device| descriptor.plan(device), check::<From, To>)
}

fn check<From: Float, To: Float>(rig: &mut Rig, plan: &Plan<Cast>) -> Result<(), Failure> {
    let values = EDGES.into_iter().chain(std::iter::repeat_with(|| rig.random.bell()));
    let input: Vec<From> = values.take(plan.descriptor().elements).map(From::nearest).collect();
    let expected: Vec<_> = input.iter().map(|&value| Approx::exact(To::nearest(value.into() as f32))).collect();
    let (input, mut output) = (rig.upload(&input)?, rig.output::<To>(expected.len())?);
    plan.run(&rig.stream, input.view(), output.view_mut())?;
    // As f32, since a 16-bit output is granted its own rounding, which would hide a tie that went the wrong way.
    let output: Vec<f32> = rig.download("output", &output)?.into_iter().map(|value| value.into() as f32).collect();
    rig.expect_values("output", &output, &expected)
}
