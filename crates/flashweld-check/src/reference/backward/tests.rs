use flashweld::{Corner, Dtype, Keys, Mask, MaskKind, Queries, Window, bf16, f16};

use super::*;
use crate::{
    approx::compare,
    data::{Content, Random, Scenario},
};

/// Every head of every query: its sequence, token and head.
fn rows<T: Float>(call: &HostAttention<T>) -> impl Iterator<Item = [usize; 3]> {
    let Attention { batch, heads, .. } = call.descriptor;
    (0..batch).flat_map(move |at| (0..call.lengths(at)[0] * heads).map(move |row| [at, row / heads, row % heads]))
}

/// The product of the output with `upstream`, whose gradient that so is.
fn loss(call: &HostAttention<f32>, upstream: &[f32]) -> f64 {
    let term = |[sequence, query, head]: [usize; 3]| -> f64 {
        let output = KvHead::new(call, sequence, head / call.descriptor.group()).attend(query, head).output;
        output.iter().zip(&upstream[call.row(3, sequence, query, head)]).map(|(of, &by)| of.value * f64::from(by)).sum()
    };
    rows(call).map(term).sum()
}

/// The queries, keys, values, bias and sinks.
fn operand(call: &mut HostAttention<f32>, index: usize) -> &mut Vec<f32> {
    let [queries, keys, values] = &mut call.inputs;
    [queries, keys, values, &mut call.bias, &mut call.sinks].into_iter().nth(index).unwrap()
}

/// The reference's gradient of each [`operand`].
fn gradients(call: &HostAttention<f32>, upstream: &[f32]) -> [Vec<f64>; 5] {
    let mut found = [0, 1, 2, 3, 4].map(|index| vec![0.0; operand(&mut call.clone(), index).len()]);
    let mut add = |index: usize, start: usize, row: &[Approx]| {
        found[index].iter_mut().skip(start).zip(row).for_each(|(sum, term)| *sum += term.value);
    };
    let (Attention { batch, kv_heads, mask, .. }, group) = (call.descriptor, call.descriptor.group());
    for (sequence, kv_head) in (0..batch * kv_heads).map(|index| (index / kv_heads, index % kv_heads)) {
        let backward = Backward::exact(call, sequence, kv_head, upstream);
        for (row, (_, saved)) in backward.rows.iter().enumerate() {
            let (query, head) = (row / group, kv_head * group + row % group);
            let of = backward.of_query(query, head);
            add(0, call.row(0, sequence, query, head).start, &of.query);
            let steps = mask.map_or([0; 4], |mask| mask.strides);
            add(3, sequence * steps[0] + head * steps[1] + query * steps[2], &of.bias);
            call.sinks.get(head).into_iter().for_each(|&sink| add(4, head, &[saved.sink_term(sink)]));
        }
        for key in backward.kv.keys() {
            (1..)
                .zip(backward.of_key(key))
                .for_each(|(at, row)| add(at, call.row(at, sequence, key, kv_head).start, &row));
        }
    }
    found
}

#[test]
fn gradients_match_finite_differences() {
    const STEP: f32 = 1.0 / 4096.0;
    let plain = Attention { v_dim: 3, ..Attention::new(Dtype::F32, 1, [1, 1], 1, 5) };
    let mask = |kind| Some(Mask { kind, covers: [1, 1], strides: [0; 4] });
    let window = Window { before: Some(2), after: Some(1) };
    let (soft_cap, dropout) = (Some(1.5), Some(0.3));
    let variants = [
        plain,
        Attention { window: Window::CAUSAL, scale: Some(-0.7), keys: Keys::Padded(9), ..plain },
        Attention { window, corner: Corner::TopLeft, mask: mask(MaskKind::Boolean), dropout, ..plain },
        Attention { queries: Queries::Packed(1), keys: Keys::Packed(1), sinks: true, soft_cap, ..plain },
        Attention { window, soft_cap, alibi: true, sinks: true, mask: mask(MaskKind::Bias), dropout, ..plain },
    ];
    let random = &mut Random::new(0);
    for variant in variants {
        let scenario = Scenario::new(variant, [4, 2], &[[5, 7], [6, 3]]);
        let mut call = HostAttention::<f32>::random(&scenario, random);
        call.bias.iter_mut().filter(|bias| **bias == f32::MIN).for_each(|bias| *bias = f32::NEG_INFINITY);
        let upstream = random.bells(call.descriptor.extents()[3].span(call.descriptor.tensor_strides()[3]));
        for (index, gradient) in gradients(&call, &upstream).into_iter().enumerate() {
            assert!(gradient.is_empty() || gradient.iter().any(|element| element.abs() > 0.01), "{index}: {scenario}");
            for (at, found) in gradient.into_iter().enumerate() {
                let value = operand(&mut call, index)[at];
                let [below, above, _] = [value - STEP, value + STEP, value].map(|moved| {
                    operand(&mut call, index)[at] = moved;
                    (f64::from(moved), loss(&call, &upstream))
                });
                let slope = if value.is_finite() { (above.1 - below.1) / (above.0 - below.0) } else { 0.0 };
                assert!((found - slope).abs() < 2e-6, "[{at}] of operand {index} is {found}, not {slope}: {scenario}");
            }
        }
    }
}

/// What a kernel could get wrong.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// It skips one key of one query.
    OneScore,
    /// It leaves out the soft cap's derivative.
    NoSlope,
    /// Every probability is 2% too large.
    Factor,
}

/// Whether a kernel that rounds the probabilities and the scores' gradients to `T` passes for each gradient.
fn model_passes<T: Float>(call: &HostAttention<T>, upstream: &[T], fault: Fault) -> [bool; 3] {
    let Attention { qk_dim, v_dim, .. } = call.descriptor;
    let ([queries, keys], kv) = (call.lengths(0), KvHead::new(call, 0, 0));
    let backward = Backward::new(call, 0, 0, |query, head| {
        let attended = kv.attend(query, head);
        let output: Vec<T> = attended.output.iter().map(|element| T::nearest(element.value as f32)).collect();
        Saved::new(&upstream[call.row(3, 0, query, head)], &output, (attended.log_sum_exp.value as f32).into())
    });
    let round = |value: f32| T::nearest(value).into() as f32;
    let mut sums = [queries * qk_dim, keys * qk_dim, keys * v_dim].map(|len| vec![0f32; len]);
    let mut add = |tensor: usize, token: usize, weight: f32, row: &[f32]| {
        sums[tensor][token * row.len()..].iter_mut().zip(row).for_each(|(sum, element)| *sum += weight * element);
    };
    for (index, (query, saved)) in backward.rows.iter().enumerate() {
        for key in kv.keys().filter(|&key| fault != Fault::OneScore || [index, key] != [15, 15]) {
            let Some(score) = kv.score(query, key) else { continue };
            let probability = (score.value.value as f32 - saved.log_sum_exp as f32).exp();
            let (probability, kept) =
                (probability * if fault == Fault::Factor { 1.02 } else { 1.0 }, kv.kept(query, key) as f32);
            let product: f32 = saved.gradient.iter().zip(kv.value(key)).map(|(first, second)| first * second).sum();
            let slope = if fault == Fault::NoSlope { 1.0 } else { score.slope.value as f32 };
            let gradient = round(round(probability) * (kept * product - saved.delta.value as f32) * slope);
            add(0, index, gradient * call.descriptor.score_scale(), kv.key(key));
            add(1, key, gradient * call.descriptor.score_scale(), &query.elements);
            add(2, key, round(probability * kept), &saved.gradient);
        }
    }
    [0, 1, 2].map(|tensor| {
        let expected: Vec<Approx> = match tensor {
            0 => (0..queries).flat_map(|query| backward.of_query(query, 0).query).collect(),
            _ => (0..keys).flat_map(|key| backward.of_key(key)[tensor - 1].clone()).collect(),
        };
        compare(&sums[tensor].iter().map(|&sum| T::nearest(sum)).collect::<Vec<_>>(), &expected).is_ok()
    })
}

fn assert_bounds<T: Float>() {
    let plain = Attention::new(T::DTYPE, 1, [1, 1], 1, 64);
    let capped = Attention { window: Window::CAUSAL, soft_cap: Some(5.0), ..plain };
    let random = &mut Random::new(0);
    let mut passes = |variant, lengths: [usize; 2], content, fault| {
        let scenario = Scenario { content, ..Scenario::new(variant, [1, 1], &[lengths]) };
        model_passes(&HostAttention::<T>::random(&scenario, random), &random.normals(lengths[0] * 64), fault)
    };
    let others = [Attention { dropout: Some(0.9), ..plain }, Attention { scale: Some(0.0), sinks: true, ..plain }];
    for variant in [plain, capped].into_iter().chain(others) {
        for lengths in [[1, 1], [3, 2], [200, 300], [2, 2000], [900, 3]] {
            for content in [Content::Random, Content::Ramp] {
                assert_eq!(
                    passes(variant, lengths, content, Fault::None),
                    [true; 3],
                    "{variant:?} {lengths:?} {content:?}"
                );
            }
        }
    }
    let mut faulty = |fault| passes(capped, [200, 200], Content::Random, fault);
    assert_ne!(faulty(Fault::OneScore), [true; 3]);
    assert_eq!(faulty(Fault::NoSlope), [false, false, true]);
    assert_eq!(faulty(Fault::Factor), [false; 3]);
}

#[test]
fn bounds_allow_roundings_and_no_fault() {
    assert_bounds::<f16>();
    assert_bounds::<bf16>();
    assert_bounds::<f32>();
}
