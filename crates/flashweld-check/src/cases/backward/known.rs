//! Faults that other libraries have had. Each answer follows without a computer, and so checks the reference too.

use flashweld::{AttentionBackward, Switch, Workspace};

use super::{
    Call, Planned,
    variants::{CAUSAL, NARROW, ONE_PASS, PACKED, PADDED, PLAIN, PLAIN_F16, SINGLE_80},
};
use crate::{
    Approx, Case, Failure, Float, Rig,
    cases::{
        HUGE_BATCH,
        flash::{
            known::{Formula, LAST_OF_80, ONE, ZERO},
            variants::Variant,
        },
    },
    data::{HostAttention, Random, Scenario},
    with_dtype,
};

/// The queries, keys, values and gradient of the output.
type Inputs = [Formula; 4];
/// The gradients of the first three, in the last sequence.
type Answers = [Formula; 3];

pub(super) fn cases() -> Vec<Case> {
    let one = |variant: Variant, lengths| Scenario::new(variant.descriptor(), [1, 1], &[lengths]);
    let mut unscaled = one(SINGLE_80, [1, 2]);
    unscaled.descriptor.scale = Some(1.0);
    let [queries, keys, values] = LAST_OF_80;
    // The probabilities are 1/4 and 3/4, and the scores' gradients -3/4 and 3/4.
    let of_last: Answers = [
        |[.., dim]| f32::from(dim == 79) * 0.75 * 3f32.ln(),
        |[key, _, dim]| f32::from(dim == 79) * [-0.75, 0.75][key],
        |[key, _, dim]| f32::from(dim == 0) * [0.25, 0.75][key],
    ];
    let empty = Scenario::new(PACKED.descriptor(), [1, 1], &[[0, 3], [2, 2]]);
    let grouped = Scenario::new(PLAIN.descriptor(), [28, 4], &[[3, 4]]);
    let head: Formula = |[_, head, _]| head as f32;
    let batch = Scenario::new(NARROW.descriptor(), [1, 1], &vec![[1, 1]; HUGE_BATCH]);
    // Where all values are alike, the scores have no gradient.
    let alike = |what, scenario, inputs, values: Formula| known(what, scenario, inputs, [ZERO, ZERO, values]);
    vec![
        alike("rows that see no key", one(CAUSAL, [3, 1]), [ONE, ONE, |_| 5.0, ONE], ONE),
        alike("very negative scores", one(PLAIN_F16, [2, 64]), [|_| 32.0, |_| -32.0, |_| 3.0, ONE], |_| 1.0 / 32.0),
        alike(
            "very negative scores in large tiles",
            one(ONE_PASS[2], [2, 64]),
            [|_| 32.0, |_| -32.0, |_| 3.0, ONE],
            |_| 1.0 / 32.0,
        ),
        alike("unused slots", one(PADDED, [1, 48]), [ONE; 4], |_| 1.0 / 48.0),
        alike("an empty sequence", empty, [ZERO, ONE, ONE, ONE], |[key, ..]| [1.5, 0.5][key]),
        alike("groups of 7", grouped, [ONE, ONE, head, head], |[_, head, _]| 0.75 * (49 * head + 21) as f32),
        alike("sums past f16's reach", one(PLAIN_F16, [4096, 64]), [ZERO, ONE, |_| 100.0, |_| 100.0], |_| 6400.0),
        known("the last of 80 dimensions", unscaled, [queries, keys, values, |[.., dim]| f32::from(dim == 0)], of_last),
        super::drawn("backward: a batch of 65,536".into(), NARROW, vec![batch], &mut Random::new(0)),
    ]
}

fn known(what: &str, scenario: Scenario, inputs: Inputs, answers: Answers) -> Case {
    let call = Call::new(scenario);
    let calls = [Switch::Off, Switch::On]
        .map(|one_pass| Call { backward: AttentionBackward { one_pass, ..call.backward }, ..call.clone() });
    super::case(format!("backward: {what}"), calls.into(), move |rig, planned, workspace| {
        with_dtype!(planned.scenario.descriptor.dtype, check(rig, planned, workspace, inputs, answers))
    })
}

fn check<T: Float>(
    rig: &mut Rig,
    planned: &Planned,
    workspace: &mut Workspace,
    inputs: Inputs,
    answers: Answers,
) -> Result<(), Failure> {
    let call = HostAttention::<T>::filled(&planned.scenario, &mut rig.random, |_, tensor, at| inputs[tensor](at));
    let mut pass = planned.forward(rig, &call, workspace, |_, at| inputs[3](at))?;
    let last = call.descriptor.batch - 1;
    for (tensor, answer) in answers.into_iter().enumerate() {
        let heads = call.descriptor.extents()[tensor].heads;
        for index in 0..call.lengths(last)[tensor.min(1)] * heads {
            let (token, head) = (index / heads, index % heads);
            let row = pass.row(tensor, [last, token, head]);
            for (dim, element) in pass.expected[tensor][row].iter_mut().enumerate() {
                let value = f64::from(answer([token, head, dim]));
                if (element.value - value).abs() > element.allowance {
                    return Err(Failure::Mismatch(format!("the reference gives {}, not {value}", element.value)));
                }
                if *element != Approx::FINITE {
                    element.value = value;
                }
            }
        }
    }
    pass.verify(rig, &planned.backward, workspace).map(drop)
}
