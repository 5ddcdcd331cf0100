//! [`QuantizedBackward`], which must be the float backward pass over the dequantized operands.

use flashweld::{BackwardViews, Device, QuantizedBackward, QuantizedBackwardPlan, Strategy};

use super::{
    name,
    variants::Strategies,
    verify::{Codecs, Source, generate, operands},
};
use crate::{
    Case, Failure, Float, Rig,
    cases::{
        backward::{
            Call, Planned,
            variants::{CAUSAL, PACKED, PLAIN},
        },
        flash::{in_call, variants::Variant},
    },
    data::Scenario,
    with_dtype,
};

pub(super) fn cases() -> [Case; 3] {
    let [wide, narrow] = [Strategy::INT8, Strategy::INT4].map(Some);
    [case(PLAIN, [wide, wide, None]), case(CAUSAL, [narrow, narrow, wide]), case(PACKED, [None, wide, None])]
}

fn case(variant: Variant, strategies: Strategies) -> Case {
    let call = Call::new(Scenario::new(variant.descriptor(), [6, 2], &[[40, 140], [33, 65]]));
    let plan = move |device: &Device| {
        let quantized = QuantizedBackward { backward: call.backward, strategies }.plan(device)?;
        Ok((call.plan(device)?, Codecs::plan(device, &call.scenario.descriptor, strategies)?, quantized))
    };
    Case::new(name("gradients, ", (variant, strategies)), plan, |rig, (floats, codecs, plan)| {
        with_dtype!(floats.scenario.descriptor.dtype, check(rig, floats, codecs, plan))
            .map_err(|failure| in_call(failure, 0, &floats.scenario, &plan.explain().replace('\n', "; ")))
    })
}

fn check<T: Float>(
    rig: &mut Rig,
    floats: &Planned,
    codecs: &Codecs,
    plan: &QuantizedBackwardPlan,
) -> Result<(), Failure> {
    let bytes = floats.workspace_bytes().max(codecs.workspace_bytes()).max(plan.workspace_bytes());
    let workspace = &mut rig.workspace(bytes)?;
    let mut call = generate::<T>(&floats.scenario, Source::Drifting, &mut rig.random);
    let original = call.upload(rig)?;
    let tensors = codecs.quantize(rig, original.input_views(), workspace)?;
    for ((input, codec), tensor) in call.inputs.iter_mut().zip(&codecs.0).zip(&tensors) {
        if let (Some(codec), Some(tensor)) = (codec, tensor) {
            *input = codec.dequantize(rig, tensor, workspace)?;
        }
    }
    let pass = floats.forward(rig, &call, workspace, |random, _| random.bell())?;
    for given in [&tensors, &[None, None, None]] {
        pass.verify_with(rig, |views| {
            let BackwardViews { extras, output, log_sum_exp, output_gradient, gradients, .. } = views;
            let inputs = operands(original.input_views(), given);
            let views = BackwardViews::new(inputs, (output, log_sum_exp), output_gradient, gradients);
            plan.run(&rig.stream, BackwardViews { extras, ..views }, workspace)
        })?;
    }
    Ok(())
}
