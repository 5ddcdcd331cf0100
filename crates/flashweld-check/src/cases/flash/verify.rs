//! Runs one attention call, and compares it with the reference.

use std::{collections::BTreeSet, ops::Range};

use flashweld::{Attention, Plan, Workspace};
use rayon::prelude::*;

use crate::{
    Approx, Failure, Float, Guarded, Rig,
    approx::compare,
    data::{DeviceAttention, HostAttention, Scenario},
    reference::KvHead,
};

/// The reference samples the rows of a call that has more multiplications than this.
const CHECKED_PRODUCTS: usize = 12_000_000;
/// What the elements between an output's rows hold, and must keep.
pub(in crate::cases) const GAP: f32 = -77.0;

/// What the output and the log-sum-exp should hold.
pub(in crate::cases) struct Expected(pub [Vec<Approx>; 2]);

impl Expected {
    pub fn new<T: Float>(call: &HostAttention<T>, scenario: &Scenario) -> Self {
        let descriptor = call.descriptor;
        let Attention { batch, heads, kv_heads, .. } = descriptor;
        let (extents, strides, group) = (descriptor.extents(), descriptor.tensor_strides(), descriptor.group());
        let is_lost = scenario.is_lost();
        let unowned = if is_lost { Approx::ANY } else { Approx::exact(GAP) };
        let [mut output, mut log_sum_exp] = [3, 4].map(|tensor| vec![unowned; extents[tensor].span(strides[tensor])]);
        let stride = sampling_stride(call);

        let attend = |index: usize| {
            let (sequence, kv_head) = (index / kv_heads, index % kv_heads);
            let kv = (!is_lost && !scenario.is_spoiled(sequence)).then(|| KvHead::new(call, sequence, kv_head));
            (0..call.lengths(sequence)[0] * group).map(move |row| {
                let (query, head) = (row / group, kv_head * group + row % group);
                let is_sampled = (sequence + query * heads + head).is_multiple_of(stride);
                let result = kv.as_ref().map(|kv| is_sampled.then(|| kv.attend(query, head)));
                ([3, 4].map(|tensor| call.row(tensor, sequence, query, head)), result)
            })
        };
        for ([row, statistic], result) in
            (0..batch * kv_heads).into_par_iter().flat_map_iter(attend).collect::<Vec<_>>()
        {
            log_sum_exp[statistic.start] = Approx::ANY;
            match result {
                None => output[row].fill(Approx::ANY),
                Some(None) => output[row].fill(Approx::FINITE),
                Some(Some(attended)) => {
                    output[row].copy_from_slice(&attended.output);
                    log_sum_exp[statistic.start] = attended.log_sum_exp;
                }
            }
        }
        Self([output, log_sum_exp])
    }
}

/// The reference checks one row in this many. Sharing no factor with the heads or a tile, it meets every head and every
/// row of a tile.
pub(in crate::cases) fn sampling_stride<T: Float>(call: &HostAttention<T>) -> usize {
    let Attention { batch, heads, qk_dim, v_dim, .. } = call.descriptor;
    let scores: usize = (0..batch).map(|sequence| call.lengths(sequence).iter().product::<usize>()).sum();
    let least = (scores * heads * (qk_dim + v_dim)).div_ceil(CHECKED_PRODUCTS).max(1);
    let is_coprime = |&stride: &usize| !(2..=stride).any(|factor| [stride, 2 * heads].map(|n| n % factor) == [0, 0]);
    (least..).find(is_coprime).unwrap_or(least)
}

/// An output with poison wherever a call must write.
pub(in crate::cases) fn blank<E: Float>(rig: &Rig, expected: &[Approx]) -> Result<Guarded<E>, Failure> {
    let blank = |&element: &Approx| if element == Approx::exact(GAP) { E::nearest(GAP) } else { E::POISON };
    rig.upload(&expected.iter().map(blank).collect::<Vec<_>>())
}

/// Says which rows of a wrong result are wrong. Each comes with its sequence, token and head.
pub(in crate::cases) fn locate<T: Float>(
    rows: impl Iterator<Item = ([usize; 3], Range<usize>)>,
    actual: &[T],
    expected: &[Approx],
) -> String {
    let wrong: Vec<_> =
        rows.filter_map(|(at, row)| Some((at, compare(&actual[row.clone()], &expected[row]).err()?))).collect();
    let Some(([sequence, token, head], first)) = wrong.first() else { return "in no single row".into() };
    let [sequences, tokens, heads] = [0, 1, 2].map(|axis| {
        let all: Vec<usize> = wrong.iter().map(|(at, _)| at[axis]).collect::<BTreeSet<_>>().into_iter().collect();
        match all[..] {
            [first, _, _, _, _, _, .., last] => format!("{first}..={last} ({} of them)", all.len()),
            _ => format!("{all:?}"),
        }
    });
    format!(
        "in {} rows: sequences {sequences}, tokens {tokens}, heads {heads}; \
         first in sequence {sequence}, token {token}, head {head}, where {first}",
        wrong.len()
    )
}

/// What a call writes.
pub(in crate::cases) struct Results<T> {
    pub output: Guarded<T>,
    pub log_sum_exp: Option<Guarded<f32>>,
}

impl<T: Float> Results<T> {
    /// Poison wherever the call must write.
    pub fn new(rig: &Rig, descriptor: &Attention, Expected([output, log_sum_exp]): &Expected) -> Result<Self, Failure> {
        let log_sum_exp = descriptor.log_sum_exp.then(|| blank(rig, log_sum_exp)).transpose()?;
        Ok(Self { output: blank(rig, output)?, log_sum_exp })
    }

    pub fn run(
        &mut self,
        rig: &Rig,
        plan: &Plan<Attention>,
        operands: &DeviceAttention<T>,
        workspace: &mut Workspace,
    ) -> flashweld::Result<()> {
        let views = operands.views(self.output.view_mut(), self.log_sum_exp.as_mut().map(Guarded::view_mut));
        plan.run(&rig.stream, views, workspace)
    }

    pub fn expect(&self, rig: &Rig, Expected([output, log_sum_exp]): &Expected) -> Result<(), Failure> {
        rig.expect("output", &self.output, output)?;
        self.log_sum_exp.iter().try_for_each(|statistics| rig.expect("log-sum-exp", statistics, log_sum_exp))
    }

    /// The same, naming the wrong rows of a call whose offsets are sound.
    pub fn expect_by_row(&self, rig: &Rig, call: &HostAttention<T>, expected: &Expected) -> Result<(), Failure> {
        let Err(failure) = self.expect(rig, expected) else { return Ok(()) };
        let (output, Attention { batch, heads, .. }) = (rig.download("output", &self.output)?, call.descriptor);
        let rows =
            (0..batch).flat_map(|at| (0..call.lengths(at)[0] * heads).map(move |row| [at, row / heads, row % heads]));
        let place = locate(rows.map(|at| (at, call.row(3, at[0], at[1], at[2]))), &output, &expected.0[0]);
        Err(failure.within(|fault| format!("{fault}; the output is wrong {place}")))
    }

    pub fn bytes(&self, rig: &Rig) -> Result<Vec<u8>, Failure> {
        let mut bytes: Vec<u8> = bytemuck::pod_collect_to_vec(&rig.download("output", &self.output)?);
        if let Some(statistics) = &self.log_sum_exp {
            bytes.extend_from_slice(bytemuck::cast_slice(&rig.download("log-sum-exp", statistics)?));
        }
        Ok(bytes)
    }
}

/// Runs a call and checks it, then replays it in graphs that must each give the same bits.
pub(in crate::cases) fn verify<T: Float>(
    rig: &Rig,
    plan: &Plan<Attention>,
    call: &HostAttention<T>,
    expected: &Expected,
    workspace: &mut Workspace,
    replays: usize,
) -> Result<Results<T>, Failure> {
    let (operands, mut results) = (call.upload(rig)?, Results::new(rig, &call.descriptor, expected)?);
    results.run(rig, plan, &operands, workspace)?;
    results.expect(rig, expected)?;
    if replays > 0 {
        let (first, mut again) = (results.bytes(rig)?, Results::new(rig, &call.descriptor, expected)?);
        let graph = rig.stream.capture(|| again.run(rig, plan, &operands, workspace))?;
        for replay in 0..replays {
            rig.stream.replay(&graph)?;
            if again.bytes(rig)? != first {
                return Err(Failure::Mismatch(format!("replay {replay} gave other bits than the first run")));
            }
        }
    }
    Ok(results)
}
