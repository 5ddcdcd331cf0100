//! The table. Each distinct descriptor costs a GPU a compilation, so options are covered in pairs, not in full.

mod activations;
mod backward;
mod batches;
mod cast;
mod decode;
mod flash;
mod gate_up;
mod graphs;
mod matmul;
mod merge;
mod pages;
mod qkv;
mod quantized;
mod runtime;
mod shapes;
mod spread;
mod tokens;

use std::{panic::resume_unwind, thread};

use flashweld::{Device, Heads, InputForm, MatmulKernel, MatrixShape, Projection, Tiling};
pub use shapes::{random_attention_cases, random_cases, random_training_cases};

use crate::{Case, Element, Failure, Rig};

const EPSILON: f32 = 1e-5;
const NORMED: InputForm = InputForm::Normed { epsilon: EPSILON };
/// More than the second or third dimension of a GPU's grid holds.
const HUGE_BATCH: usize = 65_536;

/// Every case.
pub fn cases() -> Vec<Case> {
    let families = [
        batches::every_kernel_cases,
        graphs::cases,
        backward::cases,
        quantized::cases,
        flash::cases,
        merge::cases,
        decode::cases,
        pages::cases,
        qkv::cases,
        gate_up::cases,
        batches::cases,
        matmul::cases,
        tokens::cases,
        activations::cases,
        cast::cases,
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

/// Fails unless a later result has the bits of the first one.
fn same_bits<T: Element>(name: &str, later: &[T], first: &[T]) -> Result<(), Failure> {
    let differs = |(a, b)| bytemuck::bytes_of::<T>(a) != bytemuck::bytes_of(b);
    let Some(index) = later.iter().zip(first).position(differs) else { return Ok(()) };
    let [later, first]: [f64; 2] = [later[index].into(), first[index].into()];
    Err(Failure::Mismatch(format!("{name}: [{index}] is {later}, and was {first} at first")))
}

/// Which of the kernels that a device offers a case forces.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Forced {
    All,
    /// The tiles of 128 × 128, which real prompts get and small cases do not. On Hopper they take pairs of cubes.
    Wide,
}

/// Runs `check` on the `forced` kernels of a projection, or on `Auto` if the device has none of them.
fn every_kernel_case<P: Send + 'static>(
    name: String,
    projection: Projection,
    forced: Forced,
    plan: impl Fn(&Device, MatmulKernel) -> flashweld::Result<P> + Send + Sync + 'static,
    check: fn(&mut Rig, &P) -> Result<(), Failure>,
) -> Case {
    let plan_each = move |device: &Device| {
        let mut offered = device.matmul_kernels(projection.clone())?;
        offered.retain(|kernel| {
            forced == Forced::All || matches!(kernel, MatmulKernel::Tiled(Tiling { rows: 128, tokens: 128, .. }))
        });
        let kernels = if offered.is_empty() { vec![MatmulKernel::Auto] } else { offered };
        thread::scope(|scope| {
            let plan = &plan;
            let compile = |kernel| scope.spawn(move || Ok((kernel, plan(device, kernel)?)));
            let compiling: Vec<_> = kernels.into_iter().map(compile).collect();
            compiling.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
        })
    };
    let check_each = move |rig: &mut Rig, plans: &Vec<(MatmulKernel, P)>| {
        let fault = |(kernel, plan): &(MatmulKernel, P)| Some(format!("{kernel}: {}", check(rig, plan).err()?));
        let faults: Vec<String> = plans.iter().filter_map(fault).collect();
        if faults.is_empty() { Ok(()) } else { Err(Failure::Mismatch(faults.join("\n      "))) }
    };
    Case::new(
        format!("{name}: every {}kernel", if forced == Forced::Wide { "wide " } else { "" }),
        plan_each,
        check_each,
    )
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
