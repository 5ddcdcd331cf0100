//! Projections of more tokens than a decode step has. Descriptors that differ only in their tokens share a kernel when
//! they share a tile's width.

use flashweld::{
    Activation::{Gelu, Silu},
    GateUp,
    InputForm::{self, Float, Quantized},
    Matmul, MatrixShape, Qkv, QkvEpilogue,
    RopePairing::{Adjacent, Halves},
    WeightType::{self, *},
};

use super::{
    Forced::{All, Wide},
    NORMED, gate_up, matmul,
    qkv::{self, BIAS, CACHE, epilogue},
};
use crate::Case;

const RESIDUAL: bool = true;
/// Token counts on both sides of the tiles' widths.
const TOKEN_COUNTS: [usize; 14] = [3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 100, 128, 129, 300];

pub(super) fn cases() -> Vec<Case> {
    [every_type(), every_token_count(), shapes(), gate_ups(), qkvs()].into_iter().flatten().collect()
}

/// These compile the most, so the table starts with them.
pub(super) fn every_kernel_cases() -> Vec<Case> {
    let llama = epilogue([4, 2, 64], Some((Adjacent, 64)), !BIAS, CACHE);
    let gated = |tokens| GateUp { input: NORMED, ..GateUp::new([MatrixShape::new(Q4_0, 200, 768); 2], tokens) };
    vec![
        matmul::every_kernel(plain(Q4_0, 301, 1024 + 96, 4), All),
        matmul::every_kernel(Matmul { residual: true, ..plain(Q4_K, 301, 1280, 130) }, All),
        gate_up::every_kernel(gated(24), All),
        qkv::every_kernel(qkv_descriptor([Q4_K, Q4_K, Q6_K], 768, [3, 20], NORMED, llama), All),
        gate_up::every_kernel(gated(130), Wide),
        qkv::every_kernel(qkv_descriptor([Q4_K, Q4_K, Q6_K], 768, [2, 70], NORMED, llama), Wide),
        matmul::every_kernel(plain(F32, 301, 333, 130), Wide),
        // More tiles than one wave of pairs.
        matmul::every_kernel(Matmul { input: NORMED, residual: true, ..plain(Q4_0, 70, 288, 9000) }, Wide),
    ]
}

fn plain(weight_type: WeightType, rows: usize, columns: usize, tokens: usize) -> Matmul {
    Matmul::new(MatrixShape::new(weight_type, rows, columns), tokens)
}

/// Each type with a few tokens, on which the known answers are checked too, and with many, while the options rotate.
fn every_type() -> Vec<Case> {
    let cases = |(index, weight_type): (usize, WeightType)| {
        let few = plain(weight_type, 81, 512, [12, 16, 13][index % 3]);
        let (widths, forms): ([usize; 3], &[InputForm]) = match weight_type.block_weights() {
            1 => ([333, 1001, 577], &[NORMED, Float]),
            32 => ([576, 896, 96], &[NORMED, Quantized, Float, NORMED]),
            _ => ([768, 256, 1280], &[NORMED, Quantized, Float, NORMED]),
        };
        let many =
            plain(weight_type, [131, 70, 33, 260][index % 4], widths[index % 3], [100, 129, 64, 300, 40][index % 5]);
        let many = Matmul { input: forms[index % forms.len()], residual: index / 2 % 2 == 1, ..many };
        [matmul::unlike_tokens(few), matmul::extreme_blocks(few), matmul::random_case(many)]
    };
    WeightType::ALL.into_iter().enumerate().flat_map(cases).collect()
}

fn every_token_count() -> Vec<Case> {
    let cases = |tokens: usize| {
        let descriptor = plain(Q4_K, 97, 512, tokens);
        [matmul::unlike_tokens(descriptor), matmul::extreme_blocks(descriptor), matmul::tile_tails(tokens)]
    };
    TOKEN_COUNTS.into_iter().flat_map(cases).collect()
}

fn shapes() -> Vec<Case> {
    let shapes = [
        // More tiles than one wave, whose remainder has columns to divide.
        (Q4_0, 35_001, 544, 7, Float, RESIDUAL),
        (Q8_0, 2300, 32, 1100, Float, !RESIDUAL),
        // Few tiles with many columns.
        (Q4_K, 130, 14_336, 33, NORMED, RESIDUAL),
        (Q6_K, 64, 8192, 130, Quantized, !RESIDUAL),
        (F16, 40, 8192 + 9, 20, Float, RESIDUAL),
        (Q4_0, 17, 65_536 + 32, 8, Float, !RESIDUAL),
        // Less than a tile each way.
        (BF16, 1, 1, 6, Float, !RESIDUAL),
        (F16, 3, 7, 70, NORMED, !RESIDUAL),
    ];
    let case = |(weight_type, rows, columns, tokens, input, residual)| {
        matmul::random_case(Matmul { input, residual, ..plain(weight_type, rows, columns, tokens) })
    };
    shapes.map(case).into()
}

fn gate_ups() -> Vec<Case> {
    let gate_ups = [
        ([Q4_0, Q4_0], 300, 896, 129, NORMED, Silu),
        ([Q4_K, Q4_K], 101, 4096, 8, NORMED, Gelu),
        ([Q5_K, Q6_K], 77, 768, 33, Quantized, Silu),
        ([BF16, BF16], 50, 333, 64, NORMED, Silu),
        ([F32, F32], 70, 333, 150, NORMED, Silu),
        ([Q8_0, BF16], 130, 576, 300, Float, Gelu),
        ([Q4_0, Q4_0], 17_500, 288, 6, Float, Silu),
    ];
    let case = |(types, rows, columns, tokens, input, activation): ([WeightType; 2], _, _, _, _, _)| {
        let weights = types.map(|weight_type| MatrixShape::new(weight_type, rows, columns));
        gate_up::fused_case(GateUp { input, activation, ..GateUp::new(weights, tokens) })
    };
    gate_ups.map(case).into()
}

fn qkvs() -> Vec<Case> {
    let llama = epilogue([4, 2, 128], Some((Adjacent, 128)), !BIAS, CACHE);
    let qwen = epilogue([7, 1, 64], Some((Halves, 64)), BIAS, CACHE);
    let qkvs = [
        ([Q4_K, Q4_K, Q6_K], 512, [1, 130], NORMED, llama),
        ([Q4_K, Q4_K, Q6_K], 4096, [8, 1], NORMED, llama),
        ([Q4_0; 3], 896, [3, 33], NORMED, qwen),
        ([Q4_0; 3], 896, [32, 1], NORMED, qwen),
        ([Q5_0, Q8_0, F16], 576, [1, 300], Float, epilogue([3, 1, 80], Some((Adjacent, 32)), BIAS, CACHE)),
        ([BF16, Q4_1, Q5_1], 96, [2, 8], NORMED, epilogue([4, 4, 80], Some((Halves, 20)), BIAS, !CACHE)),
        ([BF16; 3], 333, [4, 10], NORMED, epilogue([2, 1, 256], Some((Halves, 128)), !BIAS, CACHE)),
        // Heads that straddle tiles.
        ([Q8_0, Q4_0, Q5_0], 288, [3, 5], Quantized, epilogue([27, 3, 6], Some((Halves, 6)), BIAS, CACHE)),
        // A prompt that is too short for tiles.
        ([Q4_0; 3], 96, [1, 3], NORMED, qwen),
    ];
    let case = |(types, columns, tokens, input, epilogue)| {
        qkv::fused_case(qkv_descriptor(types, columns, tokens, input, epilogue))
    };
    qkvs.map(case).into()
}

fn qkv_descriptor(
    types: [WeightType; 3],
    columns: usize,
    [sequences, sequence_tokens]: [usize; 2],
    input: InputForm,
    epilogue: QkvEpilogue,
) -> Qkv {
    let (weights, epilogue) =
        (qkv::shapes(types, columns, epilogue.heads), QkvEpilogue { sequence_tokens, ..epilogue });
    Qkv { input, ..Qkv::new(weights, sequences * sequence_tokens, epilogue) }
}
