//! Dropout's mask, read from the results of both passes without the reference's hash.

use flashweld::{Workspace, bf16};

use super::{Call, Planned, variants::DROPOUT};
use crate::{
    Case, Failure, Rig,
    data::{HostAttention, Scenario},
};

/// The queries, the keys and the dimensions.
const SIZE: usize = 128;
const HEADS: usize = 2;
const SEQUENCES: usize = 2;
/// The standard deviations that a count may be from its mean.
const DEVIATIONS: f64 = 5.0;

pub(super) fn case() -> Case {
    let call = |chance| {
        let mut scenario = Scenario::new(DROPOUT.descriptor(), [HEADS; 2], &[[SIZE; 2]; SEQUENCES]);
        scenario.descriptor.dropout = Some(chance);
        Call::new(scenario)
    };
    super::case("backward: dropout's mask".into(), [0.1, 0.5, 0.0].map(call).into(), check)
}

fn check(rig: &mut Rig, planned: &Planned, workspace: &mut Workspace) -> Result<(), Failure> {
    let chance = planned.scenario.descriptor.dropout.map_or(0.0, f64::from);
    let mut masks = Vec::new();
    for seed in [[7, 0], [8, 0], [7, 1]] {
        masks.extend(dropped(rig, planned, workspace, seed)?);
    }
    let expect_share = |name: String, count: usize, share: f64| {
        let mean = share * (SIZE * SIZE) as f64;
        let limit = DEVIATIONS * (mean * (1.0 - share)).sqrt();
        rig.expect_at_most(&format!("the distance of {count} {name} from {mean}"), (count as f64 - mean).abs(), limit)
    };
    for (index, mask) in masks.iter().enumerate() {
        expect_share(format!("drops of mask {index}"), mask.iter().filter(|&&is_dropped| is_dropped).count(), chance)?;
        // Another seed, sequence or head drops independently.
        for (earlier, other) in masks[..index].iter().enumerate() {
            let both = mask.iter().zip(other).filter(|(first, second)| **first && **second).count();
            expect_share(format!("drops that masks {earlier} and {index} share"), both, chance * chance)?;
        }
    }
    Ok(())
}

/// The mask of each sequence and head. With identities as the values and as the output's gradient, the output holds the
/// probabilities, and the values' gradient holds their transpose.
fn dropped(
    rig: &mut Rig,
    planned: &Planned,
    workspace: &mut Workspace,
    seed: [u32; 2],
) -> Result<Vec<Vec<bool>>, Failure> {
    let identity = |[token, _, dim]: [usize; 3]| f32::from(token == dim);
    let mut call = HostAttention::<bf16>::filled(&planned.scenario, &mut rig.random, |random, tensor, at| {
        if tensor == 2 { identity(at) } else { random.bell() }
    });
    call.seed = seed;
    let pass = planned.forward(rig, &call, workspace, |_, at| identity(at))?;
    let (gradients, output) = (pass.verify(rig, &planned.backward, workspace)?, rig.download("output", &pass.output)?);
    let mask = |index: usize| {
        let (sequence, head) = (index / HEADS, index % HEADS);
        let is_dropped = |score: usize| {
            let (query, key) = (score / SIZE, score % SIZE);
            let forward = output[call.row(3, sequence, query, head)][key] == bf16::ZERO;
            if forward != (gradients[2][pass.row(2, [sequence, key, head])][query] == bf16::ZERO) {
                let place = format!("sequence {sequence}, head {head}, query {query}, key {key}");
                return Err(Failure::Mismatch(format!("only one of the passes drops {place}")));
            }
            Ok(forward)
        };
        (0..SIZE * SIZE).map(is_dropped).collect()
    };
    (0..SEQUENCES * HEADS).map(mask).collect()
}
