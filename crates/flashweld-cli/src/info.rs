//! `flashweld info`: the devices, the kernels that they get, and the memory that a model will need.

use std::{
    collections::BTreeSet,
    io::{Write, stdout},
    num::NonZeroUsize,
    path::PathBuf,
};

use anyhow::Result;
use flashweld::{Attention, DecodeAttention, Device, DeviceKind, Dtype, Matmul, Plan, Window};
use flashweld_llm::{Checkpoint, Config, MemoryUse, Options, Synthetic};

use crate::{
    model::source::{Caching, Loading, MODEL_HELP, locate},
    progress::Planning,
};

/// Whose shapes the kernels are chosen for when no model is given.
const EXAMPLE: &str = "llama-8b:q4_k_m";
const PROMPT_TOKENS: usize = 512;
/// A usual chat, whose memory is shown beside that of the whole context.
const CHAT_TOKENS: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: Option<PathBuf>,
    /// The tokens to count the memory for [default: 4096, and the model's most]
    #[arg(long, value_name = "N", requires = "model")]
    context: Option<usize>,
    #[command(flatten)]
    caching: Caching,
    #[command(flatten)]
    loading: Loading,
}

pub fn run(threads: Option<NonZeroUsize>, args: &Args) -> Result<()> {
    let mut output = stdout();
    let checkpoint = match &args.model {
        Some(name) => Checkpoint::open(&locate(name)?)?,
        None => EXAMPLE.parse::<Synthetic>()?.checkpoint(),
    };
    let contexts = args.contexts(checkpoint.config())?;
    match &args.model {
        Some(name) => writeln!(output, "{}\n{}", name.display(), args.describe(&checkpoint))?,
        None => writeln!(output, "kernels are shown for the shapes of {EXAMPLE}; `info MODEL` shows a model's\n")?,
    }
    for kind in [DeviceKind::Cpu, DeviceKind::Cuda, DeviceKind::Vulkan, DeviceKind::Metal] {
        let device = match Device::open(kind, threads) {
            Ok(device) => device,
            Err(reason) => {
                writeln!(output, "{reason}")?;
                continue;
            }
        };
        let free = device.free_bytes();
        writeln!(output, "{device}{}", free.map_or(String::new(), |bytes| format!("; {} free", size(bytes))))?;
        for &context in &contexts {
            let memory = checkpoint.memory(kind, args.loading.quantize, &args.options(Some(context)))?;
            writeln!(output, "{}", line(&format!("memory, {context} tokens"), &describe_memory(memory, free)))?;
        }
        for (op, kernel) in args.kernels(&device, &checkpoint) {
            writeln!(output, "{}", line(&op, &kernel.unwrap_or_else(|error| format!("none: {error}"))))?;
        }
    }
    Ok(())
}

impl Args {
    fn options(&self, context: Option<usize>) -> Options {
        Options { context, kv: self.caching.format(), ..Options::default() }
    }

    fn contexts(&self, config: &Config) -> Result<BTreeSet<usize>> {
        let context = self.options(self.context).validate(config)?;
        let chat = self.context.unwrap_or(context.min(CHAT_TOKENS));
        Ok([chat, context].into_iter().filter(|_| self.model.is_some()).collect())
    }

    fn describe(&self, checkpoint: &Checkpoint) -> String {
        let Config { architecture, layers, hidden, feed_forward, vocabulary, heads, context, .. } = checkpoint.config();
        let projections = checkpoint.projections(self.loading.quantize);
        let matrices = projections.layers.iter().flatten().chain([&projections.head]).flat_map(|each| &each.matrices);
        let types: BTreeSet<_> = matrices.map(|matrix| matrix.weight_type.to_string()).collect();
        let lines = [
            ("architecture", format!("{architecture}: {layers} layers, width {hidden}, feed-forward {feed_forward}")),
            ("heads", format!("{} of dimension {}, over {} KV heads", heads.query, heads.dim, heads.kv)),
            ("tokens", format!("{vocabulary} in the vocabulary, {context} in the context")),
            ("weights", Vec::from_iter(types).join(", ")),
        ];
        lines.map(|(label, text)| line(label, &text) + "\n").concat()
    }

    /// What the device makes of the first layer's last matmul, and of its attention.
    fn kernels(&self, device: &Device, checkpoint: &Checkpoint) -> [(String, flashweld::Result<String>); 4] {
        let _planning = Planning::on(device);
        let ([.., down], heads) = (&checkpoint.projections(self.loading.quantize).layers[0], checkpoint.config().heads);
        let matmul = |tokens| Matmul::new(down.matrices[0], tokens).plan(device).map(|plan| plan.explain());
        let prompt = Attention::new(Dtype::F16, 1, [PROMPT_TOKENS; 2], heads.query, heads.dim);
        let prompt = Attention { kv_heads: heads.kv, window: Window::CAUSAL, ..prompt };
        let mut step = DecodeAttention::new(heads, 1);
        step.options.format = self.caching.format();
        [
            ("matmul, 1 token".into(), matmul(1)),
            (format!("matmul, {PROMPT_TOKENS} tokens"), matmul(PROMPT_TOKENS)),
            ("attention, 1 token".into(), step.plan(device).map(|plan| plan.explain())),
            (format!("attention, {PROMPT_TOKENS} tokens"), Plan::attention(device, prompt).map(|plan| plan.explain())),
        ]
    }
}

fn describe_memory(MemoryUse { weights, cache, scratch }: MemoryUse, free: Option<usize>) -> String {
    let total = weights + cache + scratch;
    let verdict = if free.is_some_and(|free| free < total) { ", which does not fit" } else { "" };
    let [total, weights, cache, scratch] = [total, weights, cache, scratch].map(size);
    format!("{total}{verdict}: weights {weights}, cache {cache}, scratch {scratch}")
}

fn line(label: &str, text: &str) -> String {
    format!("  {label:<23}{text}")
}

fn size(bytes: usize) -> String {
    indicatif::DecimalBytes(bytes as u64).to_string()
}
