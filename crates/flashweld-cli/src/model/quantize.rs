//! `flashweld quantize`: writes a model as a quantized GGUF file.

use std::{
    io::{Write, stdout},
    num::NonZeroUsize,
    ops::ControlFlow,
    path::PathBuf,
    sync::atomic::Ordering,
    time::Instant,
};

use anstream::eprintln;
use anyhow::Result;
use flashweld_llm::{Quantization, Quantized, quantize_model};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::source::{MODEL_HELP, locate};
use crate::{progress::byte_progress, signals::catch_once};

/// These would end the process with its unfinished file still there. The last is for a file past `ulimit -f`.
const SIGNALS: &[std::ffi::c_int] = &[
    SIGINT,
    SIGTERM,
    #[cfg(unix)]
    signal_hook::consts::SIGXFSZ,
];

/// So would a closed terminal, unless `nohup` has said to ignore it.
fn hangup() -> &'static [std::ffi::c_int] {
    #[cfg(unix)]
    // SAFETY: the action is plain data, and the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        if libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction != libc::SIG_IGN {
            return &[libc::SIGHUP];
        }
    }
    &[]
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// The GGUF file to write
    output: PathBuf,
    /// Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0, Q4_1, Q5_0 or Q5_1
    #[arg(long = "type", default_value = "Q4_K_M", value_name = "TYPE")]
    mix: Quantization,
}

pub fn run(threads: Option<NonZeroUsize>, args: &Args) -> Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(threads.map_or(0, NonZeroUsize::get)).build_global()?;
    let source = locate(&args.model)?;
    let (start, interrupted, mut bar) = (Instant::now(), catch_once(&[SIGNALS, hangup()].concat())?, byte_progress());
    let Quantized { bytes, weights, types, too_narrow, already_quantized } =
        quantize_model(&source, &args.output, args.mix, &mut move |progress| {
            bar(progress);
            if interrupted.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;

    let matrices: usize = types.values().sum();
    if too_narrow > 0 {
        eprintln!(
            "note: {too_narrow} of {matrices} matrices have rows that their type's blocks do not divide, and got a larger type"
        );
    }
    if already_quantized > 0 {
        eprintln!(
            "note: the model was quantized already, so no matrix was made larger; its F16 or BF16 form would lose less"
        );
    }
    let types: Vec<_> = types.iter().map(|(name, count)| format!("{count} {name}")).collect();
    Ok(writeln!(
        stdout(),
        "{}: {:.1} MB, {:.2} bits a weight ({}), in {:.1} s",
        args.output.display(),
        bytes as f64 / 1e6,
        8.0 * bytes as f64 / weights as f64,
        types.join(", "),
        start.elapsed().as_secs_f64(),
    )?)
}
