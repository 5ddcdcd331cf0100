//! Tensors and gradients whose last token starts at element 2³¹.

use flashweld::{Attention, AttentionBackward, AttentionStrides, BackwardViews, Device, GradientStrides, Plan, f16};

use super::{Call, Planned, variants::CAUSAL, verify::NAMES};
use crate::{
    Case, Failure, Rig,
    cases::{
        same_bits,
        spread::{DIM, STRIDES, Spread, TOKENS},
        unless_too_large,
    },
    data::{HostAttention, Scenario},
};

/// All that the pass reads is slices of one buffer's tokens. A second buffer takes each gradient in turn.
pub(super) fn case() -> Case {
    let dense = Call::new(Scenario::new(CAUSAL.descriptor(), [1, 1], &[[TOKENS; 2]]));
    let plan = move |device: &Device| {
        let (huge, [small, .., log_sum_exp]) = (STRIDES, dense.scenario.descriptor.tensor_strides());
        let strides = AttentionStrides { queries: huge, keys: huge, values: huge, output: huge, log_sum_exp };
        let forward = Attention { strides: Some(strides), ..dense.scenario.descriptor };
        let strided = |turn: usize| {
            let [queries, keys, values] = [0, 1, 2].map(|tensor| if tensor == turn { huge } else { small });
            let strides = Some(GradientStrides { queries, keys, values, output: huge });
            Plan::attention_backward(device, AttentionBackward { strides, ..AttentionBackward::new(forward) })
        };
        Ok((dense.plan(device)?, [strided(0)?, strided(1)?, strided(2)?]))
    };
    Case::new("backward: strides past 2^31 elements", plan, |rig, (dense, strided)| {
        check(rig, dense, strided).map_err(unless_too_large)
    })
}

fn check(rig: &mut Rig, dense: &Planned, strided: &[Plan<AttentionBackward>; 3]) -> Result<(), Failure> {
    let (mut fused, mut huge) = (Spread::zeros(rig, 5)?, Spread::zeros(rig, 5)?);
    let bytes = strided.iter().map(Plan::workspace_bytes).fold(dense.workspace_bytes(), usize::max);
    let (call, workspace) =
        (HostAttention::<f16>::random(&dense.scenario, &mut rig.random), &mut rig.workspace(bytes)?);
    let pass = dense.forward(rig, &call, workspace, |random, _| random.bell())?;
    let contiguous = pass.verify(rig, &dense.backward, workspace)?;

    let upstream = rig.upload(&pass.upstream)?;
    fused.scatter(rig, pass.operands.inputs.iter().chain([&pass.output, &upstream]))?;
    let slice = |index| fused.slice(index);
    for (turn, plan) in strided.iter().enumerate() {
        let mut small = [rig.output(TOKENS * DIM)?, rig.output(TOKENS * DIM)?, rig.output(TOKENS * DIM)?];
        let mut gradients = small.each_mut().map(|gradient| gradient.view_mut());
        gradients[turn] = huge.0.view_mut();
        let (inputs, saved) = ([slice(0)?, slice(1)?, slice(2)?], (slice(3)?, pass.log_sum_exp.view()));
        plan.run(&rig.stream, BackwardViews::new(inputs, saved, slice(4)?, gradients), workspace)?;
        huge.gather(rig, &mut small[turn])?;
        for ((name, gradient), first) in NAMES.iter().zip(&small).zip(&contiguous) {
            same_bits(&format!("{name} beside a strided {}", NAMES[turn]), &rig.download(name, gradient)?, first)?;
        }
    }
    Ok(())
}
