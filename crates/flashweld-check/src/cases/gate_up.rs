use flashweld::{
    Activation::{self, Gelu, Silu},
    Gate, GateUp,
    InputForm::{Float, Quantized},
    MatmulKernel::{Auto, Portable},
    MatrixShape, Plan,
    WeightType::*,
};

use super::{Forced, NORMED, every_kernel_case, projection_label, same_bits};
use crate::{
    Approx, Case, Failure, Rig,
    data::{Activations, HostMatrix},
    reference,
};

/// Gates at which `exp`, or GELU's cube, overflows or underflows in f32.
const EXTREME_GATES: [f32; 9] = [0.0, 1e-30, 9.0, 20.0, 87.0, 89.0, 104.0, 1e4, 1e15];

pub(super) fn cases() -> Vec<Case> {
    // A float input's third token is large enough to saturate either activation.
    let fused = [
        ([Q4_0, Q4_0], 4500, 896, 1, NORMED, Silu, Auto),
        ([Q4_K, Q4_K], 100, 4096, 2, NORMED, Gelu, Auto),
        ([Q5_K, Q6_K], 17, 768, 3, Float, Silu, Auto),
        ([Q8_0, Q5_1], 300, 96, 4, Quantized, Gelu, Auto),
        ([Q5_0, F16], 100, 576, 5, NORMED, Silu, Auto),
        ([F32, F32], 1, 100, 3, Float, Gelu, Auto),
        ([BF16, Q4_1], 48, 32, 1, Float, Silu, Portable),
        ([Q4_0, Q4_0], 1500, 576, 4, NORMED, Gelu, Portable),
        ([Q4_0, Q8_0], 17, 65_536, 4, Float, Silu, Auto),
    ];
    let fused = fused.map(|(types, rows, columns, tokens, input, activation, kernel)| {
        let weights = types.map(|weight_type| MatrixShape::new(weight_type, rows, columns));
        fused_case(GateUp { weights, tokens, input, activation, kernel })
    });
    let alone = [Gate { tokens: 3, width: 1001, activation: Silu }, Gate { tokens: 1, width: 37, activation: Gelu }];
    fused.into_iter().chain(alone.map(gate_case)).collect()
}

pub(super) fn fused_case(descriptor: GateUp) -> Case {
    Case::new(name(descriptor), move |device| descriptor.plan(device), check_fused)
}

pub(super) fn every_kernel(descriptor: GateUp, forced: Forced) -> Case {
    let plan = move |device: &_, kernel| GateUp { kernel, ..descriptor }.plan(device);
    every_kernel_case(name(descriptor), descriptor.into(), forced, plan, check_fused)
}

fn name(GateUp { weights, tokens, input, activation, kernel }: GateUp) -> String {
    format!("gate-up {} {}", projection_label(&weights, tokens, input, kernel), label(activation))
}

fn check_fused(rig: &mut Rig, plan: &Plan<GateUp>) -> Result<(), Failure> {
    let GateUp { weights, tokens, input, activation, .. } = *plan.descriptor();
    let [gate, up] = weights.map(|shape| HostMatrix::random(shape, &mut rig.random));
    let input = Activations::random(input, tokens, weights[0].columns, &mut rig.random);
    let [gates, ups] = [&gate, &up].map(|matrix| input.product(matrix, plan.rounding()));
    let expected: Vec<_> = gates.into_iter().zip(ups).map(|(gate, up)| reference::gate(activation, gate, up)).collect();

    let (gate, up, input) = (gate.upload(rig.device())?, up.upload(rig.device())?, input.upload(rig)?);
    let mut workspace = rig.workspace(plan.workspace_bytes())?;
    let mut run = || {
        let mut output = rig.output(expected.len())?;
        plan.run(&rig.stream, [&gate, &up], input.input(), output.view_mut(), &mut workspace)?;
        rig.download("output", &output)
    };
    let first = run()?;
    rig.expect_values("output", &first, &expected)?;
    same_bits("output of the second run", &run()?, &first)
}

fn gate_case(descriptor: Gate) -> Case {
    let Gate { tokens, width, activation } = descriptor;
    let name = format!("gate width={width} tokens={tokens} {}", label(activation));
    Case::new(name, move |device| descriptor.plan(device), check_gate)
}

fn check_gate(rig: &mut Rig, plan: &Plan<Gate>) -> Result<(), Failure> {
    let Gate { tokens, width, activation } = *plan.descriptor();
    let extremes = EXTREME_GATES.into_iter().flat_map(|gate| [gate, -gate]);
    let ordinary = std::iter::repeat_with(|| 3.0 * rig.random.bell());
    let gates: Vec<f32> = extremes.chain(ordinary).take(tokens * width).collect();
    let ups = rig.random.bells(gates.len());
    let gated = |(&gate, &up)| reference::gate(activation, Approx::exact(gate), Approx::exact(up));
    let expected: Vec<Approx> = gates.iter().zip(&ups).map(gated).collect();

    let (gates, ups, mut output) = (rig.upload(&gates)?, rig.upload(&ups)?, rig.output(expected.len())?);
    plan.run(&rig.stream, [gates.view(), ups.view()], output.view_mut())?;
    rig.expect("output", &output, &expected)
}

fn label(activation: Activation) -> String {
    format!("{activation:?}").to_lowercase()
}
