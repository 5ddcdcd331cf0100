//! Quantizing at load.

use flashweld::WeightType::{self, *};
use flashweld_llm::{Checkpoint, Model, Quantization, quantize};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tempfile::tempdir;

use crate::common::{reference::engine_logits, *};

const QUANTIZED: [WeightType; 8] = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K];

#[test]
fn a_ramp_gives_the_blocks_worked_out_by_hand() {
    let block = |weight_type, weights: Vec<f32>| Tensor::new(weight_type, &[1, 32], &weights).bytes;
    let one = [0x00, 0x3C];
    // Column `i` has code `i`, or its low four bits, and shares a byte with column `i + 16`.
    let nibbles: Vec<u8> = (0..16).map(|code| code * 0x11).collect();
    let ramp = |levels: u8, start: f32| (0..32).map(|column| f32::from(column % levels) + start).collect();
    assert_eq!(block(Q4_0, ramp(16, -8.0)), [&one[..], &nibbles].concat());
    assert_eq!(block(Q4_1, ramp(16, 1.0)), [&one[..], &one, &nibbles].concat());
    assert_eq!(block(Q5_0, ramp(32, -16.0)), [&one[..], &[0, 0, 0xFF, 0xFF], &nibbles].concat());
    assert_eq!(block(Q5_1, ramp(32, 1.0)), [&one[..], &one, &[0, 0, 0xFF, 0xFF], &nibbles].concat());
    // Halves round away from zero.
    assert_eq!(block(Q8_0, [127.0, 0.5, -2.5, 0.0].repeat(8)), [one.into(), [127, 1, 253, 0].repeat(8)].concat());
}

#[test]
fn each_type_errs_no_more_than_its_step_allows() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    // Each group of 32 has a size of its own, so that a scale in the wrong place shows.
    let size = |index: usize| 1.0 + (index / 32 % 7) as f32 / 2.0;
    let weights: Vec<f32> = (0..70 * 512).map(|index| size(index) * random.random_range(-1.0..1.0)).collect();
    for (weight_type, bits) in QUANTIZED.into_iter().zip([4, 4, 5, 5, 8, 4, 5, 6]) {
        let rounded = Tensor::new(weight_type, &[70, 512], &weights).floats();
        let squared_error: f32 = weights.iter().zip(rounded).map(|(weight, rounded)| (weight - rounded).powi(2)).sum();
        let relative = (squared_error / weights.iter().map(|weight| weight * weight).sum::<f32>()).sqrt();
        // Uniform weights on `n` levels that reach both ends are off by `1 / (n - 1)` of their own size.
        assert!(relative < 1.02 / ((1 << bits) - 1) as f32, "{weight_type} is off by {relative}");
    }
}

#[test]
fn zero_and_tiny_blocks_stay_finite_and_nan_is_refused() {
    let weights = [[0.0; 256], [1e-30; 256]].concat();
    for weight_type in QUANTIZED {
        let rounded = Tensor::new(weight_type, &[1, 512], &weights).floats();
        assert!(rounded.iter().all(|weight| weight.abs() < 1e-20), "{weight_type}");
    }
    assert_refused(quantize(Tensor::new(F32, &[1, 32], &[f32::NAN; 32]).matrix(), Q4_0), "not finite");
}

#[test]
fn a_mix_gives_each_matrix_the_type_that_llama_cpp_would() {
    let (folder, wide) = (tempdir().unwrap(), Shape { hidden: 256, ..LLAMA });
    type TypeOf = fn(&str) -> WeightType;
    let cases: [(Shape, &str, TypeOf); 4] = [
        (wide, "q8_0", |_| Q8_0),
        (wide, "q4_0", |name| if name == "output.weight" { Q6_K } else { Q4_0 }),
        (Shape { tied: true, ..LLAMA }, "Q5_1", |name| if name == "token_embd.weight" { Q8_0 } else { Q5_1 }),
        // The attention output and down matrices are too narrow for K-quants.
        (wide, "q4_k_m", |name| match name {
            "output.weight" | "blk.1.attn_v.weight" => Q6_K,
            "blk.1.ffn_down.weight" => Q8_0,
            "blk.0.ffn_down.weight" | "blk.0.attn_output.weight" | "blk.1.attn_output.weight" => Q5_0,
            _ => Q4_K,
        }),
    ];
    for (shape, mix, type_of) in cases {
        let checkpoint = Checkpoint::open(&Tiny::floats(shape).gguf().save(&folder.path().join(mix))).unwrap();
        let at_load = Model::load(&cpu(), &checkpoint, Some(mix.parse().unwrap()), &mut |_| {}).unwrap();
        let beforehand = Tiny::new(shape, type_of).load(&cpu());
        assert_eq!(engine_logits(&at_load, &[1, 2, 3]), engine_logits(&beforehand, &[1, 2, 3]), "{mix}");
    }
    assert_refused("iq4_xs".parse::<Quantization>(), "not one of the types q4_0");
}

#[test]
fn a_quantized_file_only_ever_shrinks() {
    let folder = tempdir().unwrap();
    let checkpoint = Checkpoint::open(&Tiny::new(LLAMA, |_| Q5_0).gguf().save(&folder.path().join("q5_0"))).unwrap();
    let bytes = |mix: Option<&str>| {
        Model::load(&cpu(), &checkpoint, mix.map(|mix| mix.parse().unwrap()), &mut |_| {}).unwrap().step_bytes()
    };
    assert_eq!(bytes(Some("q8_0")), bytes(None));
    assert!(bytes(Some("q4_0")) < bytes(None));
}
