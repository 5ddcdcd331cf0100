use flashweld::{Attention, Device, Dtype, MergeAttention, Plan, f16};

use super::flash::{
    variants::CAUSAL,
    verify::{Expected, verify},
};
use crate::{
    Approx, Case, Failure, Float, Guarded, Rig,
    data::{HostAttention, Scenario},
    reference::{Attended, KvHead, merge},
    with_dtype,
};

pub(super) fn cases() -> Vec<Case> {
    let shapes = [(Dtype::F32, 300, 37), (Dtype::F16, 70_001, 8), (Dtype::BF16, 129, 512), (Dtype::BF16, 1, 1)];
    let random = shapes.map(|(dtype, rows, dim)| {
        let name = format!("merge: {dtype:?} rows={rows} dim={dim}").to_lowercase();
        let plan = move |device: &Device| MergeAttention { dtype, rows, dim }.plan(device);
        Case::new(name, plan, move |rig, plan| with_dtype!(dtype, check_random(rig, plan)))
    });
    random.into_iter().chain([halves()]).collect()
}

/// Parts whose weights are close, far apart, or nothing. Those that add nothing hold NaN.
fn check_random<T: Float>(rig: &mut Rig, plan: &Plan<MergeAttention>) -> Result<(), Failure> {
    let MergeAttention { rows, dim, .. } = *plan.descriptor();
    let mut draw = |_| {
        let centre = rig.random.pick(&[0.0, 0.0, 0.0, 200.0, -9000.0, f32::MIN, f32::NEG_INFINITY]);
        let size = if centre.is_finite() { 1.0 } else { f32::NAN };
        let output = (0..dim).map(|_| Approx::exact(T::nearest(size * rig.random.bell()))).collect();
        Attended { output, log_sum_exp: Approx::exact(centre + 2.0 * rig.random.bell()) }
    };
    let parts: [Vec<Attended>; 2] = [(); 2].map(|()| (0..rows).map(&mut draw).collect());
    let upload = |part: &[Attended]| {
        let outputs: Vec<T> = part.iter().flat_map(|row| &row.output).map(|at| T::nearest(at.value as f32)).collect();
        let statistics: Vec<f32> = part.iter().map(|row| row.log_sum_exp.value as f32).collect();
        Ok::<_, Failure>((rig.upload(&outputs)?, rig.upload(&statistics)?))
    };
    let expected: Vec<Attended> =
        parts[0].iter().zip(&parts[1]).map(|(first, second)| merge([first, second])).collect();
    check(rig, plan, &[upload(&parts[0])?, upload(&parts[1])?], &expected)
}

fn check<T: Float>(
    rig: &Rig,
    plan: &Plan<MergeAttention>,
    parts: &[(Guarded<T>, Guarded<f32>); 2],
    expected: &[Attended],
) -> Result<(), Failure> {
    let outputs: Vec<Approx> = expected.iter().flat_map(|row| row.output.clone()).collect();
    let statistics: Vec<Approx> = expected.iter().map(|row| row.log_sum_exp).collect();
    let (mut output, mut log_sum_exp) = (rig.output::<T>(outputs.len())?, rig.output(statistics.len())?);
    let parts = parts.each_ref().map(|(output, log_sum_exp)| (output.view(), log_sum_exp.view()));
    plan.run(&rig.stream, parts, output.view_mut(), log_sum_exp.view_mut())?;
    rig.expect("merged output", &output, &outputs)?;
    rig.expect("merged log-sum-exp", &log_sum_exp, &statistics)
}

/// Causal attention whose keys are cut in two, so that the first queries see none of the second half.
fn halves() -> Case {
    const QUERIES: usize = 90;
    const KEYS: [usize; 2] = [150, 70];
    const HEADS: usize = 3;
    let scenario = |keys| Scenario::new(CAUSAL.descriptor(), [HEADS, 1], &[[QUERIES, keys]]);
    let (whole, mut halves) = (scenario(KEYS[0] + KEYS[1]), KEYS.map(scenario));
    halves[0].descriptor.window.after = Some(KEYS[1]);
    let ([first, second], dim) = (halves.each_ref().map(|half| half.descriptor), whole.descriptor.v_dim);
    let plan = move |device: &Device| {
        let merging = MergeAttention { dtype: Dtype::F16, rows: QUERIES * HEADS, dim }.plan(device)?;
        Ok(([Plan::attention(device, first)?, Plan::attention(device, second)?], merging))
    };
    let body = move |rig: &mut Rig, (plans, merging): &([Plan<Attention>; 2], _)| {
        let call = HostAttention::<f16>::random(&whole, &mut rig.random);
        let calls = [0, 1].map(|half| {
            let [queries, keys, values] = &call.inputs;
            let cut = |tensor: &[f16]| tensor[half * KEYS[0] * dim..][..KEYS[half] * dim].to_vec();
            HostAttention::new(halves[half].descriptor, [queries.clone(), cut(keys), cut(values)])
        });
        let run = |half: usize| {
            let (plan, expected) = (&plans[half], Expected::new(&calls[half], &halves[half]));
            let results = verify(rig, plan, &calls[half], &expected, &mut rig.workspace(plan.workspace_bytes())?, 0)?;
            Ok::<_, Failure>((results.output, results.log_sum_exp.expect("the variant has a log-sum-exp")))
        };
        let heads = [&call, &calls[0], &calls[1]].map(|call| KvHead::new(call, 0, 0));
        // The values are those of the one call, and the allowances are what the two halves and their rounding bring.
        let expect = |row: usize| {
            let [exact, mut parts @ ..] = heads.each_ref().map(|head| head.attend(row / HEADS, row % HEADS));
            for element in parts.iter_mut().flat_map(|part| &mut part.output) {
                *element = element.widened(f16::ROUNDING * element.value.abs());
            }
            let mut merged = merge(parts.each_ref());
            merged.output.iter_mut().zip(exact.output).for_each(|(element, exact)| element.value = exact.value);
            merged.log_sum_exp.value = exact.log_sum_exp.value;
            merged
        };
        check(rig, merging, &[run(0)?, run(1)?], &(0..QUERIES * HEADS).map(expect).collect::<Vec<_>>())
    };
    Case::new("merge: two halves of the keys give one call's result", plan, body)
}
