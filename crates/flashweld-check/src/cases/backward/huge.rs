//! Tensors and gradients whose last token starts at element 2³¹.

use std::ops::Range;

use flashweld::{
    Attention, AttentionBackward, AttentionStrides, BackwardViews, Buffer, Device, GradientStrides, Plan, Strides, f16,
};

use super::{Call, Planned, variants::CAUSAL, verify::NAMES};
use crate::{
    Case, Failure, Rig,
    cases::{same_bits, unless_too_large},
    data::{HostAttention, Scenario},
};

const TOKENS: usize = 2049;
const STRIDE: usize = 1 << 20;
const DIM: usize = CAUSAL.1[0];
/// The elements from one slice of a token to the next, which keep any device's alignment.
const SLICE: usize = 256;
const LEN: usize = (TOKENS - 1) * STRIDE + 5 * SLICE;

/// All that the pass reads is slices of one buffer's tokens. A second buffer takes each gradient in turn.
pub(super) fn case() -> Case {
    let dense = Call::new(Scenario::new(CAUSAL.descriptor(), [1, 1], &[[TOKENS; 2]]));
    let plan = move |device: &Device| {
        let (huge, [small, .., log_sum_exp]) =
            (Strides { batch: 0, token: STRIDE, head: DIM }, dense.scenario.descriptor.tensor_strides());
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

/// The elements of a token in a contiguous tensor, and in a slice of a huge one.
fn rows(token: usize, slice: usize) -> [Range<usize>; 2] {
    [token * DIM, token * STRIDE + slice * SLICE].map(|start| start..start + DIM)
}

fn check(rig: &mut Rig, dense: &Planned, strided: &[Plan<AttentionBackward>; 3]) -> Result<(), Failure> {
    rig.require_room(LEN * size_of::<f16>())?;
    let bytes = strided.iter().map(Plan::workspace_bytes).fold(dense.workspace_bytes(), usize::max);
    let (call, workspace) =
        (HostAttention::<f16>::random(&dense.scenario, &mut rig.random), &mut rig.workspace(bytes)?);
    let pass = dense.forward(rig, &call, workspace, |random, _| random.bell())?;
    let contiguous = pass.verify(rig, &dense.backward, workspace)?;

    let (stream, mut fused, mut huge) =
        (&rig.stream, Buffer::zeros(rig.device(), LEN)?, Buffer::zeros(rig.device(), LEN)?);
    let upstream = rig.upload(&pass.upstream)?;
    for (slice, tensor) in pass.operands.inputs.iter().chain([&pass.output, &upstream]).enumerate() {
        for [from, to] in (0..TOKENS).map(|token| rows(token, slice)) {
            stream.copy(tensor.part(from)?, fused.slice_mut(to)?)?;
        }
    }
    let slice = |index: usize| fused.slice(index * SLICE..LEN);
    for (turn, plan) in strided.iter().enumerate() {
        let mut small = [rig.output(TOKENS * DIM)?, rig.output(TOKENS * DIM)?, rig.output(TOKENS * DIM)?];
        let mut gradients = small.each_mut().map(|gradient| gradient.view_mut());
        gradients[turn] = huge.view_mut();
        let (inputs, saved) = ([slice(0)?, slice(1)?, slice(2)?], (slice(3)?, pass.log_sum_exp.view()));
        plan.run(stream, BackwardViews::new(inputs, saved, slice(4)?, gradients), workspace)?;
        for [to, from] in (0..TOKENS).map(|token| rows(token, 0)) {
            stream.copy(huge.slice(from)?, small[turn].part_mut(to)?)?;
        }
        for ((name, gradient), first) in NAMES.iter().zip(&small).zip(&contiguous) {
            same_bits(&format!("{name} beside a strided {}", NAMES[turn]), &rig.download(name, gradient)?, first)?;
        }
    }
    Ok(())
}
