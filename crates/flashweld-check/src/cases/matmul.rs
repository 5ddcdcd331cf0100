use flashweld::{
    InputForm::{self, Float, Quantized},
    Matmul,
    MatmulKernel::{Auto, Naive, Portable},
    MatrixShape, Plan,
    WeightType::{self, *},
};

use super::{Forced, HUGE_BATCH, NORMED, every_kernel_case, flags, projection_label, same_bits};
use crate::{
    Approx, Case, Failure, Rig,
    data::{Activations, HostMatrix},
    reference,
};

pub(super) fn cases() -> Vec<Case> {
    let edges = [
        // Rows enough for many tiles a block.
        (Q4_0, 9001, 512, 1, Float, Auto),
        (Q6_K, 4500, 256, 3, NORMED, Auto),
        (Q8_0, 9001, 96, 2, Quantized, Portable),
        // A real layer's width, so that every stage of a pipeline is reused.
        (Q4_K, 530, 14_336, 1, Float, Auto),
        // Too wide for shared memory.
        (Q4_0, 33, 65_536 + 32, 4, NORMED, Auto),
        (Q5_K, 17, 262_144, 1, Float, Auto),
        (Q4_1, 17, 65_536, 3, Quantized, Portable),
        (F16, 17, 65_536 + 7, 2, NORMED, Auto),
        // More tokens than one pass takes.
        (Q4_0, 100, 576, 5, NORMED, Auto),
        (Q4_K, 17, 512, 9, Quantized, Auto),
        (BF16, 17, 100, 9, Float, Portable),
        (Q8_0, 3, 32, HUGE_BATCH, Float, Auto),
        (Q4_0, 100, 576, 2, Float, Naive),
        (Q6_K, 17, 512, 1, Float, Naive),
        (F16, 300, 100, 5, Float, Naive),
    ];
    let edges = edges.map(|(weight_type, rows, columns, tokens, input, kernel)| {
        let weights = MatrixShape::new(weight_type, rows, columns);
        Matmul { weights, tokens, input, residual: input == Quantized, kernel }
    });
    let random = every_type_and_token_count().chain(edges).map(random_case);
    let extremes =
        WeightType::ALL.map(|weight_type| extreme_blocks(Matmul::new(MatrixShape::new(weight_type, 17, 512), 2)));
    random.chain(extremes).chain([tile_tails(1)]).collect()
}

/// Each type with 1 to 4 tokens, while the other options rotate at their own paces.
fn every_type_and_token_count() -> impl Iterator<Item = Matmul> {
    let descriptor = |index: usize, weight_type: WeightType, step: usize| {
        let (widths, forms): ([usize; 4], &[InputForm]) = match weight_type.block_weights() {
            1 => ([1, 7, 100, 2500], &[Float, NORMED]),
            32 => ([32, 96, 576, 4096 + 896], &[Float, NORMED, Quantized]),
            _ => ([256, 768, 2048, 4096 + 256], &[Float, NORMED, Quantized]),
        };
        let rows = [100, 17, 1, 300, 48][(index + 2 * step) % 5];
        Matmul {
            weights: MatrixShape::new(weight_type, rows, widths[(index + step) % 4]),
            tokens: step + 1,
            input: forms[(index + step) % forms.len()],
            residual: (index / 2 + step) % 2 == 1,
            kernel: if (index + index / 4 + 3 * step) % 4 == 1 { Portable } else { Auto },
        }
    };
    let types = WeightType::ALL.into_iter().enumerate();
    types.flat_map(move |(index, weight_type)| (0..4).map(move |step| descriptor(index, weight_type, step)))
}

pub(super) fn random_case(descriptor: Matmul) -> Case {
    Case::new(name(descriptor), move |device| descriptor.plan(device), check_random)
}

pub(super) fn every_kernel(descriptor: Matmul, forced: Forced) -> Case {
    let plan = move |device: &_, kernel| Matmul { kernel, ..descriptor }.plan(device);
    every_kernel_case(name(descriptor), descriptor.into(), forced, plan, check_random)
}

fn name(descriptor: Matmul) -> String {
    let Matmul { weights, tokens, input, residual, kernel } = descriptor;
    format!("matmul {}{}", projection_label(&[weights], tokens, input, kernel), flags([(residual, "residual")]))
}

pub(super) fn check_random(rig: &mut Rig, plan: &Plan<Matmul>) -> Result<(), Failure> {
    let Matmul { weights, tokens, input, .. } = *plan.descriptor();
    let matrix = HostMatrix::random(weights, &mut rig.random);
    let input = Activations::random(input, tokens, weights.columns, &mut rig.random);
    let product = input.product(&matrix, plan.rounding());
    check(rig, plan, &matrix, &input, product).map(drop)
}

/// Runs twice, since a kernel must leave its workspace fit for the next call, and returns the output.
fn check(
    rig: &mut Rig,
    plan: &Plan<Matmul>,
    matrix: &HostMatrix,
    input: &Activations,
    mut expected: Vec<Approx>,
) -> Result<Vec<f32>, Failure> {
    let residual = plan.descriptor().residual.then(|| rig.random.bells(expected.len()));
    for (element, &before) in expected.iter_mut().zip(residual.iter().flatten()) {
        *element = *element + Approx::exact(before);
    }
    let (weights, input) = (matrix.upload(rig.device())?, input.upload(rig)?);
    let mut workspace = rig.workspace(plan.workspace_bytes())?;
    let mut run = || {
        let mut output = residual.as_ref().map_or_else(|| rig.output(expected.len()), |before| rig.upload(before))?;
        plan.run(&rig.stream, &weights, input.input(), output.view_mut(), &mut workspace)?;
        rig.download("output", &output)
    };
    let first = run()?;
    rig.expect_values("output", &first, &expected)?;
    same_bits("output of the second run", &run()?, &first).map(|()| first)
}

/// Weights of 1 against the given tokens in turn, each with the answer that every row should give.
fn ones_case(what: &str, descriptor: Matmul, tokens: Vec<(Vec<f32>, f64)>) -> Case {
    let body = move |rig: &mut Rig, plan: &Plan<Matmul>| {
        let (weights, tokens) = (descriptor.weights, tokens.iter().cycle().take(descriptor.tokens));
        let matrix = HostMatrix::ones(weights);
        let input = Activations::floats(weights.columns, tokens.clone().flat_map(|token| token.0.clone()).collect());
        let output = check(rig, plan, &matrix, &input, input.product(&matrix, plan.rounding()))?;
        // Equal activations all round the same way, and errors may average a quarter of their allowance.
        let share = 1e-5 + 4.0 * reference::unit_roundoff(plan.rounding());
        let answers: Vec<_> = tokens.flat_map(|token| vec![Approx::relative(token.1, share); weights.rows]).collect();
        rig.expect_values("output against the known answer", &output, &answers)
    };
    Case::new(format!("{}: {what}", name(descriptor)), move |device| descriptor.plan(device), body)
}

/// The descriptor has 512 columns of floats, and no residual.
pub(super) fn extreme_blocks(descriptor: Matmul) -> Case {
    let huge = ([vec![4096.0; 32], vec![0.0; 480]].concat(), 131_072.0);
    let tiny = ([[0.0; 256], [1e-30; 256]].concat(), 256e-30);
    ones_case("a block sum past f16, zero and tiny blocks", descriptor, vec![huge, tiny, (vec![0.0; 512], 0.0)])
}

pub(super) fn tile_tails(tokens: usize) -> Case {
    ones_case("tails of a tile", Matmul::new(MatrixShape::new(Q8_0, 96, 896), tokens), vec![(vec![1.0; 896], 896.0)])
}

/// Every other token becomes tiny, huge, zero or not finite, and the rest must keep their bits. The descriptor has
/// floats for input, and no residual.
pub(super) fn unlike_tokens(descriptor: Matmul) -> Case {
    const FACTORS: [f32; 5] = [f32::NAN, 1e30, 1e-30, 0.0, f32::INFINITY];
    let body = move |rig: &mut Rig, plan: &Plan<Matmul>| {
        let Matmul { weights, tokens, input, .. } = descriptor;
        let matrix = HostMatrix::random(weights, &mut rig.random);
        let mut input = Activations::random(input, tokens, weights.columns, &mut rig.random);
        let ordinary = check(rig, plan, &matrix, &input, input.product(&matrix, plan.rounding()))?;

        let changed = (1..tokens).step_by(2).zip(FACTORS.into_iter().cycle());
        changed.clone().for_each(|(token, factor)| input.scale_token(token, factor));
        let mut expected = input.product(&matrix, plan.rounding());
        for (token, _) in changed.filter(|(_, factor)| !factor.is_finite()) {
            expected[token * weights.rows..][..weights.rows].fill(Approx::ANY);
        }
        let unlike = check(rig, plan, &matrix, &input, expected)?;
        let mut unchanged = unlike.chunks(weights.rows).zip(ordinary.chunks(weights.rows)).step_by(2);
        unchanged.try_for_each(|(later, first)| same_bits("a token whose neighbours changed", later, first))
    };
    let name = format!("{}: tiny, huge, zero and nan tokens", name(descriptor));
    Case::new(name, move |device| descriptor.plan(device), body)
}
