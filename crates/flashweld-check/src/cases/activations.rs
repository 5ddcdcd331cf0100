use flashweld::{InputForm, Plan, Quantize, RmsNorm};

use super::{EPSILON, HUGE_BATCH, flags};
use crate::{Approx, Case, Failure, Rig, approx::FEW_ROUNDINGS, data::Activations, reference::BLOCK};

pub(super) fn cases() -> Vec<Case> {
    let plain = [(1, 1), (5, 1001), (2, 65_536 + 4), (HUGE_BATCH, 3)].map(|(tokens, width)| (tokens, width, false));
    let norms = plain.into_iter().chain([(1, 1152, true), (7, 1001, true)]).map(|(tokens, width, residual)| {
        let descriptor = RmsNorm { tokens, width, epsilon: EPSILON, residual };
        let name = format!("rms-norm width={width} tokens={tokens}{}", flags([(residual, "residual")]));
        Case::new(name, move |device| descriptor.plan(device), check_norm)
    });
    let quantizers = [(1, 32), (5, 4096 + 96), (HUGE_BATCH, 32)].map(|(tokens, width)| {
        let body = move |rig: &mut Rig, plan: &Plan<Quantize>| {
            let input = Activations::random(InputForm::Float, tokens, width, &mut rig.random);
            check_quantize(rig, plan, &input)
        };
        let descriptor = Quantize { tokens, width };
        Case::new(format!("quantize width={width} tokens={tokens}"), move |device| descriptor.plan(device), body)
    });
    let edges = Case::new(
        "quantize: ties, and zero, tiny and huge blocks",
        |device| Quantize { tokens: 1, width: BLOCK }.plan(device),
        check_edge_blocks,
    );
    norms.chain(quantizers).chain([edges]).collect()
}

fn check_norm(rig: &mut Rig, plan: &Plan<RmsNorm>) -> Result<(), Failure> {
    let RmsNorm { tokens, width, epsilon, residual } = *plan.descriptor();
    let host = Activations::random(InputForm::Normed { epsilon }, tokens, width, &mut rig.random);
    let (input, mut output) = (host.upload(rig)?, rig.output(tokens * width)?);
    let mut expected = host.normed();
    if residual {
        let before = rig.random.bells(expected.len());
        expected.iter_mut().zip(&before).for_each(|(element, &before)| *element = *element + Approx::exact(before));
        output = rig.upload(&before)?;
    }
    plan.run(&rig.stream, input.values.view(), input.norm.view(), output.view_mut())?;
    rig.expect("output", &output, &expected)
}

fn check_edge_blocks(rig: &mut Rig, plan: &Plan<Quantize>) -> Result<(), Failure> {
    let ties = std::array::from_fn(|index| if index == 0 { 127.0 } else { index as f32 - 16.5 });
    // The scale of 1e-37 is subnormal, and its reciprocal overflows.
    let uniform = [0.0, 1e-30, 1e-37, 4096.0, -1e30].map(|value| [value; BLOCK]);
    [ties]
        .iter()
        .chain(&uniform)
        .try_for_each(|block| check_quantize(rig, plan, &Activations::floats(BLOCK, block.into())))
}

fn check_quantize(rig: &Rig, plan: &Plan<Quantize>, input: &Activations) -> Result<(), Failure> {
    let blocks = input.quantized();
    let (input, mut codes, mut scales) =
        (input.upload(rig)?, rig.output(blocks.len() * BLOCK)?, rig.output(plan.descriptor().scales_len())?);
    plan.run(&rig.stream, input.values.view(), codes.view_mut(), scales.view_mut())?;
    rig.expect("codes", &codes, &blocks.iter().flat_map(|block| block.codes.map(Approx::exact)).collect::<Vec<_>>())?;
    let pairs = blocks.iter().flat_map(|block| [block.scale, block.sum()]);
    rig.expect("scales", &scales, &pairs.map(|value| Approx::relative(value, FEW_ROUNDINGS)).collect::<Vec<_>>())
}
