use flashweld::{
    Heads,
    InputForm::{Float, Quantized},
    KvFormat, KvOutput,
    MatmulKernel::{Auto, Portable},
    MatrixShape, NO_POSITION, Plan, Qkv, QkvEpilogue, QkvViews, QkvWeights, Rope, RopeCache, RopeFrequencies,
    RopePairing::{self, Adjacent, Halves},
    WeightType::{self, *},
};

use super::{
    EPSILON, Forced, NORMED, every_kernel_case, flags, heads_label, pages_past_i32, projection_label, unless_too_large,
};
use crate::{
    Approx, Case, Failure, Rig,
    data::{Activations, HostMatrix, Placement, QkvOperands},
    reference,
};

/// A case runs as often as it takes for its tokens to be at each of these.
const PLACEMENTS: [Placement; 9] = [
    Placement::At(Placement::TABLE_END - 1),
    Placement::At(Placement::TABLE_END),
    Placement::At(0),
    Placement::At(NO_POSITION),
    Placement::At(63),
    Placement::PastThePool(1000, 0),
    Placement::At(64),
    Placement::PastThePool(77, u32::MAX),
    // Its offset wraps back into the pool in 32 bits.
    Placement::PastThePool(5, (1 << 26) - 2),
];

pub(super) const BIAS: bool = true;
pub(super) const CACHE: bool = true;

pub(super) fn cases() -> Vec<Case> {
    let qwen = epilogue([28, 4, 128], Some((Halves, 128)), BIAS, CACHE);
    let llama = epilogue([8, 2, 128], Some((Adjacent, 128)), !BIAS, CACHE);
    let narrow = epilogue([9, 3, 64], Some((Adjacent, 64)), !BIAS, CACHE);
    let cached =
        |format: &str, epilogue| QkvEpilogue { cache: Some(format.parse().expect("it is a format")), ..epilogue };
    let fused = [
        ([Q4_0; 3], 256, 1, NORMED, Auto, cached("bf16", llama)),
        ([Q4_0, Q4_0, Q8_0], 256, 40, NORMED, Auto, cached("tq4,bf16", QkvEpilogue { sequence_tokens: 20, ..narrow })),
        ([Q4_0; 3], 896, 1, NORMED, Auto, qwen),
        ([Q4_K, Q4_K, Q6_K], 1024, 1, NORMED, Auto, llama),
        ([Q5_0, Q5_0, Q8_0], 576, 2, NORMED, Portable, narrow),
        ([Q4_1, Q5_1, Q8_0], 96, 3, Quantized, Auto, epilogue([4, 4, 80], Some((Halves, 20)), BIAS, !CACHE)),
        ([Q5_K, F16, Q4_0], 256, 4, NORMED, Auto, epilogue([2, 1, 256], Some((Halves, 128)), !BIAS, CACHE)),
        ([F32, BF16, F16], 100, 5, Float, Auto, epilogue([3, 1, 80], Some((Adjacent, 32)), BIAS, CACHE)),
        ([BF16, Q6_K, F32], 512, 2, Float, Portable, epilogue([7, 1, 64], None, BIAS, CACHE)),
        ([Q4_K, Q4_K, Q6_K], 512, 9, Float, Auto, epilogue([4, 2, 64], None, !BIAS, !CACHE)),
        // Heads that straddle tiles.
        ([Q8_0, Q4_0, Q5_0], 32, 3, Float, Auto, epilogue([9, 3, 6], Some((Halves, 6)), BIAS, CACHE)),
        ([Q4_0; 3], 65_536, 4, NORMED, Auto, epilogue([2, 1, 16], Some((Halves, 16)), BIAS, CACHE)),
    ];
    let fused = fused.map(|(types, columns, tokens, input, kernel, epilogue)| Qkv {
        weights: shapes(types, columns, epilogue.heads),
        tokens,
        input,
        epilogue,
        kernel,
    });
    let alone = [
        (1, qwen),
        (2, cached("bf16,f16", narrow)),
        (5, epilogue([3, 1, 80], Some((Adjacent, 32)), !BIAS, CACHE)),
        (3, epilogue([4, 2, 6], Some((Halves, 4)), BIAS, !CACHE)),
        (21, QkvEpilogue { sequence_tokens: 7, ..narrow }),
    ];
    let alone = alone.map(|(tokens, epilogue)| RopeCache::new(tokens, epilogue));
    let normed = [
        (1, epilogue([16, 8, 128], Some((Halves, 128)), !BIAS, CACHE)),
        (3, cached("bf16", epilogue([4, 1, 256], Some((Halves, 256)), !BIAS, CACHE))),
        (40, QkvEpilogue { sequence_tokens: 20, ..narrow }),
        (2, epilogue([2, 1, 512], Some((Halves, 128)), !BIAS, CACHE)),
        (5, epilogue([9, 3, 6], Some((Halves, 4)), !BIAS, !CACHE)),
        (2, epilogue([7, 1, 80], None, !BIAS, !CACHE)),
    ];
    let normed = normed.map(|(tokens, epilogue)| RopeCache { tokens, epilogue, head_norm: Some(EPSILON) });

    let mut cases: Vec<Case> = fused.map(fused_case).into_iter().chain(alone.map(rope_case)).collect();
    cases.extend(normed.map(rope_case));
    let huge_pool = fused[4];
    cases.push(Case::new(
        "qkv: a pool past 2^31 elements",
        move |device| huge_pool.plan(device),
        move |rig, plan| check_fused(rig, plan, pages_past_i32(narrow.heads)).map_err(unless_too_large),
    ));
    let (sin, cos) = 1f64.sin_cos();
    let (far_sin, far_cos) = 800f64.sin_cos();
    let first = [1.0, 0.0, 0.0, 0.0];
    cases.extend([
        known_rotation("adjacent pairing", Adjacent, 1.0, 1, first, [cos, sin, 0.0, 0.0]),
        known_rotation("halves pairing", Halves, 1.0, 1, first, [cos, 0.0, sin, 0.0]),
        known_rotation("frequency factors", Adjacent, 8.0, 800, [1.0, 0.0, 1.0, 0.0], [far_cos, far_sin, cos, sin]),
    ]);
    cases
}

pub(super) fn epilogue(heads: [usize; 3], rope: Option<(RopePairing, usize)>, bias: bool, cache: bool) -> QkvEpilogue {
    let [query, kv, dim] = heads;
    let rope = rope.map(|(pairing, rotary_dim)| Rope { pairing, rotary_dim });
    QkvEpilogue {
        heads: Heads { query, kv, dim },
        bias,
        rope,
        cache: cache.then_some(KvFormat::F16),
        sequence_tokens: 1,
    }
}

pub(super) fn shapes(types: [WeightType; 3], columns: usize, heads: Heads) -> [MatrixShape; 3] {
    std::array::from_fn(|index| MatrixShape::new(types[index], heads.widths()[index], columns))
}

pub(super) fn fused_case(descriptor: Qkv) -> Case {
    Case::new(name(descriptor), move |device| descriptor.plan(device), |rig, plan| check_fused(rig, plan, 0))
}

pub(super) fn every_kernel(descriptor: Qkv, forced: Forced) -> Case {
    let plan = move |device: &_, kernel| Qkv { kernel, ..descriptor }.plan(device);
    every_kernel_case(name(descriptor), descriptor.into(), forced, plan, |rig, plan| check_fused(rig, plan, 0))
}

fn name(Qkv { weights, tokens, input, epilogue, kernel }: Qkv) -> String {
    format!("qkv {} {}", projection_label(&weights, tokens, input, kernel), label(epilogue))
}

fn rope_case(descriptor: RopeCache) -> Case {
    let norm = flags([(descriptor.head_norm.is_some(), "head-norm")]);
    let name = format!("rope tokens={} {}{norm}", descriptor.tokens, label(descriptor.epilogue));
    Case::new(name, move |device| descriptor.plan(device), check_rope)
}

fn label(epilogue: QkvEpilogue) -> String {
    let rope = epilogue.rope.map(|rope| format!(" {:?}={}", rope.pairing, rope.rotary_dim).to_lowercase());
    let cache = epilogue.cache.map_or(String::new(), |format| format!("cache={format}"));
    let sequences = format!("sequence-tokens={}", epilogue.sequence_tokens);
    let options = flags([
        (epilogue.bias, "bias"),
        (epilogue.cache.is_some(), &cache),
        (epilogue.sequence_tokens > 1, &sequences),
    ]);
    format!("{}{}{options}", heads_label(epilogue.heads), rope.unwrap_or_default())
}

/// The placements of each run.
fn rounds(tokens: usize, sequence_tokens: usize) -> Vec<Vec<Placement>> {
    if sequence_tokens > 1 {
        return vec![(0..tokens).map(|token| prompt_placement(token, sequence_tokens)).collect()];
    }
    let round = move |first: usize| PLACEMENTS.into_iter().cycle().skip(first).take(tokens).collect();
    (0..PLACEMENTS.len()).step_by(tokens).map(round).collect()
}

/// Prompts that cross into a new page, start from nothing and run off their table. Each ends in padding.
fn prompt_placement(token: usize, sequence_tokens: usize) -> Placement {
    let (sequence, index) = (token / sequence_tokens, token % sequence_tokens);
    let start = [62, 0, Placement::TABLE_END - 2][sequence % 3];
    let is_padding = index >= sequence_tokens - sequence_tokens.div_ceil(5);
    Placement::At(if is_padding { NO_POSITION } else { start + index as u32 })
}

fn check_fused(rig: &mut Rig, plan: &Plan<Qkv>, skipped_pages: usize) -> Result<(), Failure> {
    let Qkv { weights, tokens, input, epilogue, .. } = *plan.descriptor();
    let matrices = weights.map(|shape| HostMatrix::random(shape, &mut rig.random));
    let input = Activations::random(input, tokens, weights[0].columns, &mut rig.random);
    let products = matrices.each_ref().map(|matrix| input.product(matrix, plan.rounding()));

    let weights = QkvWeights::new(rig.device(), matrices.each_ref().map(HostMatrix::matrix), &epilogue)?;
    let (input, mut workspace) = (input.upload(rig)?, rig.workspace(plan.workspace_bytes())?);
    for placements in rounds(tokens, epilogue.sequence_tokens) {
        let mut operands = QkvOperands::new(rig, epilogue, &placements, skipped_pages)?;
        plan.run(&rig.stream, &weights, input.input(), operands.views(), &mut workspace)?;
        operands.expect(rig, &products)?;
    }
    Ok(())
}

fn check_rope(rig: &mut Rig, plan: &Plan<RopeCache>) -> Result<(), Failure> {
    // Each head has a size of its own. At the second epsilon matters, and the last is past f16's range.
    const HEAD_SIZES: [f32; 5] = [1.0, 2e-3, 0.0, 30.0, 1e6];
    let RopeCache { tokens, epilogue, head_norm } = *plan.descriptor();
    let dim = epilogue.heads.dim;
    let mut products = epilogue.heads.widths().map(|width| rig.random.bells(tokens * width));
    let mut exact = products.each_ref().map(|product| product.iter().copied().map(Approx::exact).collect());
    let weights: Vec<f32> = (0..2 * dim).map(|_| rig.random.factor()).collect();
    if let Some(epsilon) = head_norm {
        for (index, weights) in weights.chunks(dim).enumerate() {
            for (head, size) in products[index].chunks_mut(dim).zip(HEAD_SIZES.iter().cycle()) {
                head.iter_mut().for_each(|element| *element *= size);
            }
            exact[index] =
                products[index].chunks(dim).flat_map(|head| reference::rms_norm(head, weights, epsilon)).collect();
        }
    }
    let weights = rig.upload(&weights)?;
    let [q, k, v] = [rig.upload(&products[0])?, rig.upload(&products[1])?, rig.upload(&products[2])?];
    for placements in rounds(tokens, epilogue.sequence_tokens) {
        let mut operands = QkvOperands::new(rig, epilogue, &placements, 0)?;
        plan.run(&rig.stream, [q.view(), k.view(), v.view()], head_norm.map(|_| weights.view()), operands.views())?;
        operands.expect(rig, &exact)?;
    }
    Ok(())
}

/// One head of four elements at base 10,000, with the second frequency divided by `factor`.
fn known_rotation(
    what: &str,
    pairing: RopePairing,
    factor: f64,
    position: u32,
    head: [f32; 4],
    answer: [f64; 4],
) -> Case {
    let descriptor = RopeCache::new(1, epilogue([1, 1, 4], Some((pairing, 4)), !BIAS, !CACHE));
    let body = move |rig: &mut Rig, plan: &Plan<RopeCache>| {
        let rope = Rope { pairing, rotary_dim: 4 };
        let mut frequencies = rope.frequencies(10_000.0);
        frequencies[1] /= factor;
        let mut rotated = head.map(Approx::exact);
        reference::rotate(&mut rotated, rope, &frequencies, position);

        let (input, positions) = (rig.upload(&head)?, rig.upload(&[position])?);
        let [mut queries, mut keys, mut values] = [rig.output(4)?, rig.output(4)?, rig.output(4)?];
        let views = QkvViews {
            bias: None,
            frequencies: Some(&RopeFrequencies::new(rig.device(), &frequencies)?),
            positions: Some(positions.view()),
            queries: queries.view_mut(),
            kv: KvOutput::Floats { keys: keys.view_mut(), values: values.view_mut() },
        };
        plan.run(&rig.stream, [input.view(); 3], None, views)?;
        rig.expect("queries", &queries, &answer.map(|value| Approx { value, allowance: 1e-5 }))?;
        rig.expect("keys", &keys, &rotated)?;
        rig.expect("values", &values, &head.map(Approx::exact))
    };
    Case::new(format!("rope: {what}"), move |device| descriptor.plan(device), body)
}
