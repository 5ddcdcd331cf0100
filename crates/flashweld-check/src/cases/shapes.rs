//! Cases with random descriptors, for devices on which planning is cheap.

use flashweld::{Activation, GateUp, InputForm, Matmul, MatmulKernel, MatrixShape, Qkv, RopePairing, WeightType};

use super::{NORMED, backward, decode, flash, gate_up, matmul, qkv, quantized};
use crate::{Case, data::Random};

/// `count` cases of the projections and of attention, whose shapes and options follow from `seed`.
pub fn random_cases(seed: u64, count: usize) -> Vec<Case> {
    let random = &mut Random::new(seed);
    let families = [flash::random_case, matmul_case, gate_up_case, qkv_case, decode::random_case];
    families.iter().cycle().take(count).map(|case| case(random)).collect()
}

/// `count` cases of [`flashweld::Attention`] alone, whose variants, shapes and strides follow from `seed`.
pub fn random_attention_cases(seed: u64, count: usize) -> Vec<Case> {
    let random = &mut Random::new(seed);
    (0..count).map(|_| flash::random_case(random)).collect()
}

/// `count` cases of the backward pass, of quantized attention and of quantizing, whose variants follow from `seed`.
pub fn random_training_cases(seed: u64, count: usize) -> Vec<Case> {
    let random = &mut Random::new(seed);
    let families = [backward::random_case, quantized::random_case, quantized::random_conversion];
    families.iter().cycle().take(count).map(|case| case(random)).collect()
}

/// What all projections choose.
struct Choices<const N: usize> {
    types: [WeightType; N],
    columns: usize,
    tokens: usize,
    input: InputForm,
    kernel: MatmulKernel,
}

fn choices<const N: usize>(random: &mut Random) -> Choices<N> {
    let types = [(); N].map(|()| random.pick(&WeightType::ALL));
    let block = types.iter().fold(1, |block, weight_type| weight_type.block_weights().max(block));
    let forms = if types.iter().all(|weight_type| weight_type.is_quantized()) { 3 } else { 2 };
    Choices {
        types,
        columns: block * random.within(1..1300 / block),
        tokens: {
            let most = random.pick(&[4, 10, 70]);
            random.within(1..most + 1)
        },
        input: random.pick(&[InputForm::Float, NORMED, InputForm::Quantized][..forms]),
        kernel: random.pick(&[MatmulKernel::Auto, MatmulKernel::Portable]),
    }
}

fn matmul_case(random: &mut Random) -> Case {
    let Choices { types: [weight_type], columns, tokens, input, kernel } = choices(random);
    let weights = MatrixShape::new(weight_type, random.within(1..200), columns);
    matmul::random_case(Matmul { weights, tokens, input, residual: random.pick(&[false, true]), kernel })
}

fn gate_up_case(random: &mut Random) -> Case {
    let Choices { types, columns, tokens, input, kernel } = choices(random);
    let (rows, activation) = (random.within(1..200), random.pick(&[Activation::Silu, Activation::Gelu]));
    let weights = types.map(|weight_type| MatrixShape::new(weight_type, rows, columns));
    gate_up::fused_case(GateUp { weights, tokens, input, activation, kernel })
}

fn qkv_case(random: &mut Random) -> Case {
    let Choices { types, columns, tokens, input, kernel } = choices(random);
    let (kv, pairs) = (random.within(1..4), random.within(1..40));
    let pairing = random.pick(&[None, Some(RopePairing::Adjacent), Some(RopePairing::Halves)]);
    let rope = pairing.map(|pairing| (pairing, 2 * random.within(1..pairs + 1)));
    let [bias, cache] = [(); 2].map(|()| random.pick(&[false, true]));
    let epilogue = qkv::epilogue([kv * random.within(1..5), kv, 2 * pairs], rope, bias, cache);
    qkv::fused_case(Qkv { weights: qkv::shapes(types, columns, epilogue.heads), tokens, input, epilogue, kernel })
}
