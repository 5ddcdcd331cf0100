//! `flashweld check model`: a whole model on the chosen device, against the CPU and against itself.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anstream::eprintln;
use anyhow::{Result, ensure};
use flashweld::{Device, DeviceKind, InstructionSet, KvFormat, PAGE_TOKENS};
use flashweld_llm::{Agreement, Config, Model, Options, Session, read_text};

use super::{
    routes::{self, Predictions, Subject, TOKENS},
    source::{Caching, Loading, Shortened, Source, fixed_tokens},
    verdicts::Verdicts,
};

/// What is compared with the CPU's kernels: a prompt that enters the second page, and steps that enter the third.
const PROMPT_TOKENS: usize = 2 * PAGE_TOKENS - 10;
const COMPARED_TOKENS: usize = PROMPT_TOKENS + 20;

/// Two correct devices sum in different orders. That flips the rounding of some 8-bit activations, and soon their
/// rounding errors are independent: about 0.5% in each of a layer's four matmul inputs, on each device. The bound is
/// twice what those add up to. The errors of layers, and of the head, add as squares.
const ERROR_PER_LAYER: f64 = 0.03;
/// KL divergence is about half the variance of a logit's error, so this is the same bound for logits of size one. It
/// catches what the relative error misses in trained models, whose logits share a large offset.
const KL_PER_LAYER: f64 = ERROR_PER_LAYER * ERROR_PER_LAYER / 2.0;
/// The bound on the mean divergence from the predictions with float activations.
const MAX_KL_FROM_FLOATS: f64 = 0.005;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: Shortened,
    /// Compare with float activations on the start of this text [default: tokens that the model draws]
    #[arg(long, value_name = "FILE", conflicts_with = "synthetic")]
    text: Option<PathBuf>,
    /// Compare with float activations on fixed ids that make no sense, where rounding matters more
    #[arg(long, conflicts_with = "text")]
    fixed_ids: bool,
    /// The lengths of prompt chunks to try
    #[arg(long, value_delimiter = ',', default_value = "1,7,64,512", value_name = "N,…")]
    chunk_tokens: Vec<usize>,
    /// The sizes of batches to try
    #[arg(long, value_delimiter = ',', default_value = "1,3,8,32", value_name = "N,…")]
    sequences: Vec<usize>,
    /// How often a decode step is replayed
    #[arg(long, default_value = "1000", value_name = "N")]
    replays: NonZeroUsize,
    #[command(flatten)]
    caching: Caching,
    #[command(flatten)]
    loading: Loading,
}

/// The logits after every token, from a reference with the same format of cache.
struct Expected {
    logits: Predictions,
    /// Its logits with an f16 cache, if the format is another.
    with_f16: Option<Predictions>,
}

impl Expected {
    fn new(
        model: &Model,
        kv: KvFormat,
        route: impl Fn(Subject<'_>) -> flashweld_llm::Result<Predictions>,
    ) -> Result<Self> {
        let with_f16 = (kv != KvFormat::F16).then(|| route(Subject { model, kv: KvFormat::F16 })).transpose()?;
        Ok(Self { logits: route(Subject { model, kv })?, with_f16 })
    }

    /// What the cache adds to the squared relative error and to the KL divergence of these predictions. Keys that differ
    /// a little get other codes, so at worst two caches err independently, and each as much as the reference's does.
    fn cache_noise(&self, actual: &[(usize, Vec<f32>)]) -> (f64, f64) {
        let Some(with_f16) = &self.with_f16 else { return (0.0, 0.0) };
        let mut cost = Agreement::default();
        actual.iter().for_each(|&(index, _)| cost.add(&with_f16[index].1, &self.logits[index].1));
        (2.0 * cost.relative_error().powi(2), 2.0 * cost.mean_kl())
    }
}

pub fn run(device: &Device, threads: Option<NonZeroUsize>, args: &Args) -> Result<()> {
    let checkpoint = args.model.open()?;
    let (config, kv) = (checkpoint.config(), args.caching.format());
    let chunks = args.chunk_tokens.iter().map(|&tokens| Options { chunk_tokens: Some(tokens), ..Options::default() });
    for options in chunks.chain(args.sequences.iter().map(|&sequences| Options { sequences, ..Options::default() })) {
        Options { kv, ..options }.validate(config)?;
    }
    let text = args.text.as_ref().map(|path| read_tokens(&args.model.source, path)).transpose()?;
    let fixed_ids = fixed_tokens(config, 0, TOKENS);

    // The CPU is compared with its own plain kernels.
    let instructions =
        if device.info().kind == DeviceKind::Cpu { InstructionSet::Plain } else { InstructionSet::best() };
    let reference = Device::cpu_with(instructions, threads)?;
    eprintln!("reference: {reference}");
    let mut verdicts = Verdicts::start();
    let compared = |subject: Subject<'_>| routes::alone(subject, &fixed_ids[..COMPARED_TOKENS], None, PROMPT_TOKENS);
    let expected = Expected::new(&args.loading.load(&reference, &checkpoint)?, kv, compared)?;
    let model = args.loading.load(device, &checkpoint)?;
    let subject = Subject { model: &model, kv };
    against_the_cpu(&mut verdicts, config, &expected, &compared(subject)?);
    count_launches(&mut verdicts, device, subject)?;

    let floats = args.loading.load_dequantized(&Device::cpu(threads)?, &checkpoint)?;
    let tokens = match text {
        Some(tokens) => tokens,
        None if args.fixed_ids => fixed_ids.clone(),
        None => routes::own_text(Subject { model: &floats, kv: KvFormat::F16 })?,
    };
    let expected = Expected::new(&floats, kv, |subject| routes::alone(subject, &tokens, None, TOKENS))?;
    drop(floats);
    for &chunk_tokens in &args.chunk_tokens {
        let actual = routes::alone(subject, &tokens, Some(chunk_tokens), TOKENS)?;
        against_floats(&mut verdicts, &format!("chunks of {chunk_tokens}"), &expected, &actual);
    }
    for &sequences in &args.sequences {
        check_batch(&mut verdicts, subject, &tokens, sequences, &expected)?;
    }

    let replays = args.replays.get();
    let same = routes::identical_replays(subject, &fixed_ids[..COMPARED_TOKENS], replays)?;
    verdicts.add(same == replays, format!("replays: {same} of {replays} gave the same bits"));
    verdicts.finish()
}

fn read_tokens(source: &Source, path: &Path) -> Result<Vec<u32>> {
    let mut tokens = source.tokenizer()?.encode_text(&read_text(path)?)?;
    ensure!(tokens.len() >= TOKENS, "{} has {} tokens, and the checks need {TOKENS}", path.display(), tokens.len());
    tokens.truncate(TOKENS);
    Ok(tokens)
}

fn agreement(expected: &Expected, actual: &[(usize, Vec<f32>)]) -> (Agreement, String) {
    let mut agreement = Agreement::default();
    actual.iter().for_each(|(index, logits)| agreement.add(&expected.logits[*index].1, logits));
    (agreement, format!("same top token in {} of {}", agreement.same_top(), agreement.rows()))
}

fn against_the_cpu(verdicts: &mut Verdicts, config: &Config, expected: &Expected, actual: &Predictions) {
    let stages = (config.layers + 1) as f64;
    for (route, actual) in [("prompt chunks", &actual[..PROMPT_TOKENS]), ("decode steps", &actual[PROMPT_TOKENS..])] {
        let (agreement, tops) = agreement(expected, actual);
        let (squared_noise, kl_noise) = expected.cache_noise(actual);
        let max_error = (ERROR_PER_LAYER.powi(2) * stages + squared_noise).sqrt();
        let max_kl = KL_PER_LAYER * stages + kl_noise;
        let (error, kl) = (agreement.relative_error(), agreement.mean_kl());
        let finding = format!(
            "{route}: relative error {error:.2e} (bound {max_error:.2e}), KL {kl:.2e} (bound {max_kl:.2e}), {tops}"
        );
        verdicts.add(error <= max_error && kl <= max_kl, finding);
    }
}

fn against_floats(verdicts: &mut Verdicts, route: &str, expected: &Expected, actual: &Predictions) {
    let (agreement, tops) = agreement(expected, actual);
    let (kl, max_kl) = (agreement.mean_kl(), MAX_KL_FROM_FLOATS + expected.cache_noise(actual).1);
    let finding = format!("{route}: KL {kl:.2e} from float activations (bound {max_kl:.2e}), {tops}");
    verdicts.add(kl <= max_kl, finding);
}

fn count_launches(verdicts: &mut Verdicts, device: &Device, Subject { model, kv }: Subject<'_>) -> Result<()> {
    let mut session = Session::new(model, &Options { kv, ..Options::default() })?;
    let (per_step, per_layer) = (session.launches_per_step()?, session.launches_per_layer()?);
    // In a shader, one workgroup cannot read another's results, so merging attention's splits is a launch of its own.
    let merges = usize::from(matches!(device.info().kind, DeviceKind::Vulkan | DeviceKind::Metal));
    let (layers, bound) = (model.config().layers, model.config().architecture.launches_per_layer() + merges);
    let finding = format!("launches: {per_step} a step of {layers} layers, {per_layer} a layer (bound {bound})");
    verdicts.add(per_layer <= bound, finding);
    Ok(())
}

fn check_batch(
    verdicts: &mut Verdicts,
    subject: Subject<'_>,
    tokens: &[u32],
    sequences: usize,
    floats: &Expected,
) -> Result<()> {
    let (route, first) = (format!("batch of {sequences}"), routes::in_batch(subject, tokens, sequences, 0)?);
    against_floats(verdicts, &route, floats, &first);

    if sequences > 1 {
        let second = routes::in_batch(subject, tokens, sequences, 1)?;
        let is_same = |(a, b): (&f32, &f32)| a.is_finite() && a.to_bits() == b.to_bits();
        let same = first.iter().zip(&second).filter(|(a, b)| a.1.iter().zip(&b.1).all(is_same)).count();
        let finding = format!("{same} of {} predictions have the same bits among other neighbours", first.len());
        verdicts.add(same == first.len(), format!("{route}: {finding}"));
    }

    let [together, singly] = routes::answers(subject, sequences)?;
    let same = together.iter().zip(&singly).filter(|(a, b)| a == b).count();
    let finding = format!("{same} of {} answers are those drawn alone, one step at a time", singly.len());
    verdicts.add(same == singly.len(), format!("{route}: {finding}"));
    Ok(())
}
