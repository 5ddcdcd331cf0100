//! Faults that other libraries have had. Each answer follows without a computer, and so checks the reference too.

use flashweld::{Attention, AttentionStrides, AttentionViews, Corner, Plan, f16};

use super::{
    variants::{CAUSAL, NARROW, PACKED, PADDED, PLAIN, PLAIN_F16, SINGLE_80, Variant},
    verify::{Expected, Results, verify},
};
use crate::{
    Approx, Case, Failure, Float, Rig,
    cases::{
        HUGE_BATCH,
        spread::{DIM, STRIDES, Spread, TOKENS},
        unless_too_large,
    },
    data::{HostAttention, Scenario},
    reference::KvHead,
    with_dtype,
};

/// An element, from its token, head and dimension.
pub(in crate::cases) type Formula = fn([usize; 3]) -> f32;

pub(in crate::cases) const ZERO: Formula = |_| 0.0;
pub(in crate::cases) const ONE: Formula = |_| 1.0;
const TOKEN: Formula = |[token, ..]| token as f32;
const LATE_PEAK: Formula = |[token, ..]| 125.0 * f32::from(token == 200);
/// A query and two keys that differ only in the last of 80 dimensions, with values of 0 and 4.
pub(in crate::cases) const LAST_OF_80: [Formula; 3] = [
    |[.., dim]| f32::from(dim == 79),
    |[token, _, dim]| f32::from(dim == 79 && token == 1) * 3f32.ln(),
    |[token, ..]| 4.0 * token as f32,
];

pub(super) fn cases() -> Vec<Case> {
    let one = |variant: Variant, lengths| Scenario::new(variant.descriptor(), [1, 1], &[lengths]);
    let mut top_left = one(CAUSAL, [2, 4]);
    top_left.descriptor.corner = Corner::TopLeft;
    let mut unscaled = one(SINGLE_80, [1, 2]);
    unscaled.descriptor.scale = Some(1.0);
    let empty = Scenario::new(PACKED.descriptor(), [1, 1], &[[0, 3], [2, 2]]);
    let grouped = Scenario::new(PLAIN.descriptor(), [28, 4], &[[3, 5]]);
    let batch = Scenario::new(NARROW.descriptor(), [1, 1], &vec![[1, 1]; HUGE_BATCH]);
    vec![
        known("rows that see no key", one(CAUSAL, [3, 1]), [ONE, ONE, |_| 5.0], |[query, ..]| [0.0, 0.0, 5.0][query]),
        known("aligned to the last key", one(CAUSAL, [2, 4]), [ZERO, ONE, TOKEN], |[query, ..]| [1.0, 1.5][query]),
        known("aligned to the first key", top_left, [ZERO, ONE, TOKEN], |[query, ..]| [0.0, 0.5][query]),
        known("very negative scores", one(PLAIN_F16, [2, 70]), [|_| 32.0, |_| -32.0, |_| 3.0], |_| 3.0),
        known("very large scores", one(PLAIN_F16, [2, 300]), [|_| 8000.0, |_| 20_000.0, |_| 3.0], |_| 3.0),
        known("a late score that overflows", one(PLAIN_F16, [2, 300]), [ONE, LATE_PEAK, TOKEN], |_| 200.0),
        known("a NaN query over split keys", one(PLAIN_F16, [1, 4096]), [|_| f32::NAN, ONE, ONE], |_| f32::NAN),
        known("unused slots", one(PADDED, [1, 48]), [ONE, ONE, ONE], ONE),
        known("an empty sequence", empty, [ZERO, ONE, |[token, ..]| 1.0 + token as f32], |[query, ..]| {
            [1.0, 1.5][query]
        }),
        known("groups of 7", grouped, [ONE, ONE, |[_, head, _]| head as f32], |[_, head, _]| (head / 7) as f32),
        known("the last of 80 dimensions", unscaled, LAST_OF_80, |_| 3.0),
        known("a sum past the range of f16", one(PLAIN_F16, [130, 4096]), [ZERO, ONE, |_| 100.0], |_| 100.0),
        // With one key, the reference's output is the value.
        super::case("flash: a batch of 65,536".into(), vec![batch], 0),
        planned("a replay reads what the buffers hold then", one(CAUSAL, [3, 1500]), check_capture),
        huge_strides(),
    ]
}

fn planned(
    what: &str,
    scenario: Scenario,
    body: impl Fn(&mut Rig, &Scenario, &Plan<Attention>) -> Result<(), Failure> + Clone + Send + Sync + 'static,
) -> Case {
    let descriptor = scenario.descriptor;
    let plan = move |device: &_| Plan::attention(device, descriptor);
    Case::new(format!("flash: {what}"), plan, move |rig, plan| body(rig, &scenario, plan))
}

fn known(what: &str, scenario: Scenario, inputs: [Formula; 3], answer: Formula) -> Case {
    planned(what, scenario, move |rig, scenario, plan| {
        with_dtype!(scenario.descriptor.dtype, check_known(rig, scenario, plan, inputs, answer))
    })
}

fn check_known<T: Float>(
    rig: &mut Rig,
    scenario: &Scenario,
    plan: &Plan<Attention>,
    inputs: [Formula; 3],
    answer: Formula,
) -> Result<(), Failure> {
    let call = HostAttention::<T>::filled(scenario, &mut rig.random, |_, tensor, at| inputs[tensor](at));
    let (mut expected, Attention { batch, heads, .. }) = (Expected::new(&call, scenario), scenario.descriptor);
    for index in 0..call.lengths(batch - 1)[0] * heads {
        let (query, head) = (index / heads, index % heads);
        for (dim, element) in expected.0[0][call.row(3, batch - 1, query, head)].iter_mut().enumerate() {
            let answer = Approx::relative(answer([query, head, dim]).into(), 1e-5);
            if *element != Approx::FINITE && (element.value - answer.value).abs() > answer.allowance {
                return Err(Failure::Mismatch(format!("the reference gives {}, not {}", element.value, answer.value)));
            }
            *element = answer;
        }
    }
    verify(rig, plan, &call, &expected, &mut rig.workspace(plan.workspace_bytes())?, 0).map(drop)
}

fn check_capture(rig: &mut Rig, scenario: &Scenario, plan: &Plan<Attention>) -> Result<(), Failure> {
    let [ones, twos] = [1.0, 2.0].map(|value| {
        HostAttention::<f16>::filled(scenario, &mut rig.random, |_, tensor, _| if tensor == 2 { value } else { 0.5 })
    });
    let (expected, mut operands) = (Expected::new(&twos, scenario), ones.upload(rig)?);
    let mut results = Results::new(rig, &scenario.descriptor, &expected)?;
    let mut workspace = rig.workspace(plan.workspace_bytes())?;
    let graph = rig.stream.capture(|| results.run(rig, plan, &operands, &mut workspace))?;
    rig.expect("output after the capture", &results.output, &vec![Approx::exact(f64::NAN); expected.0[0].len()])?;
    rig.stream.write(operands.inputs[2].view_mut(), &twos.inputs[2])?;
    rig.stream.replay(&graph)?;
    results.expect(rig, &expected)
}

/// Queries, keys and values are slices of one buffer's tokens, whose last starts at element 2³¹, as does the output's.
fn huge_strides() -> Case {
    let dense = Scenario::new(PLAIN_F16.descriptor(), [1, 1], &[[TOKENS; 2]]);
    let mut strided = dense.clone();
    let [queries, keys, values, output, log_sum_exp] = [STRIDES; 5];
    strided.descriptor.strides = Some(AttentionStrides { queries, keys, values, output, log_sum_exp });
    let check = move |rig: &mut Rig, plan: &Plan<Attention>| {
        let (mut fused, mut output) = (Spread::zeros(rig, 3)?, Spread::zeros(rig, 3)?);
        let call = HostAttention::<f16>::random(&dense, &mut rig.random);
        let (copies, mut gathered) = (call.upload(rig)?, rig.output::<f16>(TOKENS * DIM)?);
        fused.scatter(rig, &copies.inputs)?;
        let views = AttentionViews::new([fused.slice(0)?, fused.slice(1)?, fused.slice(2)?], output.0.view_mut());
        plan.run(&rig.stream, views, &mut rig.workspace(plan.workspace_bytes())?)?;
        output.gather(rig, &mut gathered)?;
        let Expected([mut expected, _]) = Expected::new(&call, &dense);
        expected[(TOKENS - 1) * DIM..].copy_from_slice(&KvHead::new(&call, 0, 0).attend(TOKENS - 1, 0).output);
        rig.expect("output", &gathered, &expected)
    };
    planned("strides past 2^31 elements", strided, move |rig, _, plan| check(rig, plan).map_err(unless_too_large))
}
