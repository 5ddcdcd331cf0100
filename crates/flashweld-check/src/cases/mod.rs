//! The table. Each distinct descriptor costs a GPU a compilation, so options are covered in pairs, not in full.

mod activations;
mod attention;
mod flash;
mod gate_up;
mod graphs;
mod matmul;
mod merge;
mod qkv;
mod runtime;
mod shapes;
mod tokens;

use flashweld::{Heads, InputForm, MatmulKernel, MatrixShape};
pub use shapes::{random_attention_cases, random_cases};

use crate::{Case, Failure};

const EPSILON: f32 = 1e-5;
const NORMED: InputForm = InputForm::Normed { epsilon: EPSILON };
/// More than the second or third dimension of a GPU's grid holds.
const HUGE_BATCH: usize = 65_536;

/// Every case.
pub fn cases() -> Vec<Case> {
    let families = [
        graphs::cases,
        flash::cases,
        merge::cases,
        attention::cases,
        qkv::cases,
        gate_up::cases,
        matmul::cases,
        tokens::cases,
        activations::cases,
        runtime::cases,
    ];
    families.into_iter().flat_map(|family| family()).collect()
}

/// The pages that put the rest of a pool past element 2³¹.
fn pages_past_i32(heads: Heads) -> usize {
    (1usize << 31).div_ceil(heads.page_elements())
}

/// A device that is too small for a case of several gigabytes has not failed it.
fn unless_too_large(failure: Failure) -> Failure {
    match failure {
        Failure::Call(error @ flashweld::Error::OutOfMemory { .. }) => Failure::NotApplicable(error.to_string()),
        other => other,
    }
}

/// Words for a name, each only if its condition holds.
fn flags<const N: usize>(flags: [(bool, &str); N]) -> String {
    flags.iter().filter(|flag| flag.0).map(|flag| format!(" {}", flag.1)).collect()
}

fn heads_label(heads: Heads) -> String {
    format!("heads={}/{} dim={}", heads.query, heads.kv, heads.dim)
}

fn projection_label(matrices: &[MatrixShape], tokens: usize, input: InputForm, kernel: MatmulKernel) -> String {
    let types: Vec<String> = matrices.iter().map(|matrix| matrix.weight_type.to_string().to_lowercase()).collect();
    let options = flags([
        (matches!(input, InputForm::Normed { .. }), "normed"),
        (input == InputForm::Quantized, "quantized"),
        (kernel == MatmulKernel::Portable, "portable"),
        (kernel == MatmulKernel::Naive, "naive"),
    ]);
    format!("{} {}x{} tokens={tokens}{options}", types.join("+"), matrices[0].rows, matrices[0].columns)
}
