//! `flashweld bench decode`.

mod recode;
mod step;

use anyhow::{Context, Result};
use flashweld::{DecodeAttention, DecodeOptions, Heads, KvFormat, PAGE_TOKENS};
use flashweld_check::{
    Rig,
    data::{Decoder, HostCache, plain_rows},
};
use serde_json::json;

use super::{
    limits::{Factors, sequence_bytes},
    meter::{Meter, Pace, Work, plan_all, require_size, rotated, time},
    plot::{self, Chart},
};
use crate::{
    device,
    model::source::{Loading, Source},
};

/// About this many heads of a result are compared with the reference, and at least one of each sequence.
const CHECKED_HEADS: usize = 4;

// With a model, whole decode steps are timed instead of the op.
#[derive(clap::Args)]
#[command(mut_group("Source", |model| {
    model.required(false).conflicts_with_all(["heads", "kv_heads", "head_dim", "queries", "recode"])
}))]
#[command(mut_arg("quantize", |quantize| quantize.requires("Source")))]
pub struct Args {
    #[command(flatten)]
    source: Option<Source>,
    #[command(flatten)]
    loading: Loading,
    /// The cache's format, such as f16, tq4 or tq8,tq4 (keys, values). Repeat it, or put `/` between several.
    #[arg(long, value_delimiter = '/', default_value = "f16", value_name = "FORMAT/…")]
    kv: Vec<KvFormat>,
    /// The query heads.
    #[arg(long, default_value_t = 32, value_name = "N")]
    heads: usize,
    /// The key and value heads.
    #[arg(long, default_value_t = 8, value_name = "N")]
    kv_heads: usize,
    /// The elements of a head.
    #[arg(long, default_value_t = 128, value_name = "N")]
    head_dim: usize,
    /// The cached tokens of each sequence.
    #[arg(long, value_delimiter = ',', default_value = "128,4096,32768", value_name = "N,…")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    length: Vec<u32>,
    /// The sequences.
    #[arg(long, value_delimiter = ',', default_value = "1", value_name = "N,…")]
    sequences: Vec<usize>,
    /// The queries of each sequence: 1 to 16.
    #[arg(long, value_delimiter = ',', default_value = "1", value_name = "N,…")]
    queries: Vec<usize>,
    /// Skip the unfused chain.
    #[arg(long)]
    no_baselines: bool,
    /// Also time the encoding and decoding of one sequence's pages.
    #[arg(long)]
    recode: bool,
    /// Print a line of JSON for each result.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    plot: plot::Options,
}

/// The fused op, and the chain that it is compared with.
struct Ways {
    fused: Decoder,
    unfused: Option<Decoder>,
}

pub fn run(device: &device::Options, args: &Args) -> Result<()> {
    match &args.source {
        Some(source) => args.plot.run(device, &format!("decode {source}"), |chart| step::run(chart, source, args)),
        None => args.plot.run(device, "decode", |chart| time_op(chart, args)),
    }
}

fn time_op(chart: &Chart, args: &Args) -> Result<()> {
    let device = &chart.device;
    let heads = Heads { query: args.heads, kv: args.kv_heads, dim: args.head_dim };
    // f16 comes first, for the others to be compared with, and formats that have the same exact rows stay together.
    let mut formats = args.kv.clone();
    formats.sort_by_key(|format| (format.exact().keys as u8, format.exact().values as u8, format.is_coded()));
    let mut descriptors = Vec::new();
    for &sequences in &args.sequences {
        for &sequence_tokens in &args.queries {
            descriptors.extend(formats.iter().map(|&format| DecodeAttention {
                options: DecodeOptions { format, sequence_tokens, ..DecodeOptions::PLAIN },
                ..DecodeAttention::new(heads, sequences.saturating_mul(sequence_tokens))
            }));
        }
    }
    let plans = plan_all(&descriptors, |&fused| {
        let unfused = DecodeAttention { options: DecodeOptions { unfused: true, ..fused.options }, ..fused };
        let (fused, unfused) = rayon::join(
            || Decoder::plan(device, fused),
            || (!args.no_baselines).then(|| Decoder::plan(device, unfused)),
        );
        Ok(Ways { fused: fused?, unfused: unfused.transpose()? })
    })?;
    let longest = args.length.iter().copied().fold(0, u32::max) as usize;
    for descriptor in &descriptors {
        require_size(sequence_bytes(heads, KvFormat::F16, longest).saturating_mul(sequences(descriptor)))?;
    }

    let (meter, mut rig) = (Meter::new(chart, args.json)?, Rig::aligned(device, 0)?);
    for (index, batch) in plans.chunks(formats.len()).enumerate() {
        for length in args.length.iter().map(|&length| length as usize) {
            let mut f16_seconds = None;
            for alike in batch.chunk_by(|a, b| format(a).exact() == format(b).exact()) {
                let descriptor = alike[0].fused.descriptor();
                let cache =
                    HostCache::new(descriptor, &vec![length; sequences(descriptor)], &mut rig.random, plain_rows);
                for ways in alike {
                    let context = || format!("{length} keys in {}", format(ways));
                    measure(&meter, &mut rig, ways, (&cache, length), &mut f16_seconds).with_context(context)?;
                    if args.recode && index == 0 && format(ways).is_coded() && length >= PAGE_TOKENS {
                        recode::measure(&meter, &rig, heads, format(ways), (&cache, length)).with_context(context)?;
                    }
                }
            }
        }
    }
    Ok(())
}

fn format(ways: &Ways) -> KvFormat {
    ways.fused.descriptor().options.format
}

fn sequences(descriptor: &DecodeAttention) -> usize {
    descriptor.tokens / descriptor.options.sequence_tokens
}

fn measure(
    meter: &Meter,
    rig: &mut Rig,
    ways: &Ways,
    (cache, length): (&HostCache, usize),
    f16_seconds: &mut Option<f64>,
) -> Result<()> {
    let descriptor = ways.fused.descriptor();
    let DecodeAttention { heads, options: DecodeOptions { format, sequence_tokens, .. }, .. } = *descriptor;
    let (Heads { query, kv, dim }, sequences) = (heads, sequences(descriptor));
    let bytes = sequences * sequence_bytes(heads, format, length);
    let queries = rig.random.bells(ways.fused.elements());
    let (uploaded, decoded) = cache.upload(rig, &ways.fused, 0)?;
    let budget = length * dim * CHECKED_HEADS.div_ceil(sequences);
    let expected = cache.attend(descriptor, [decoded.as_ref().unwrap_or(&cache.pools); 2], &queries, budget);
    let copies = rotated(bytes, |_| uploaded.duplicate(rig))?;

    let time_and_check = |decoder: &Decoder| -> Result<f64> {
        let mut operands = decoder.operands(rig, &queries)?;
        let seconds = time(&rig.stream, Pace::BRISK, &copies, |cache| decoder.run(&rig.stream, cache, &mut operands))?;
        decoder.expect(rig, &cache.positions, &operands.take_output(rig)?, &expected)?;
        Ok(seconds)
    };
    let per_token = bytes as f64 / (sequences * length) as f64;
    let work = |decoder: &Decoder, speedup: Option<f64>| Work {
        label: format!("{format} {query}/{kv} × {dim}, {length} keys, n={sequences}×{sequence_tokens}"),
        fields: json!({
            "op": "decode", "kv": format.to_string(), "heads": query, "kv_heads": kv, "head_dim": dim, "length": length,
            "sequences": sequences, "queries": sequence_tokens, "bytes_per_token": per_token,
            "speedup_over_f16": speedup, "launches": decoder.launches(), "kernel": decoder.attention().explain(),
        }),
        bytes,
        operations: (4 * queries.len()).saturating_mul(length),
        factors: Factors::F32,
    };
    let fused = time_and_check(&ways.fused)?;
    if format == KvFormat::F16 {
        *f16_seconds = Some(fused);
    }
    let speedup = f16_seconds.map(|f16| f16 / fused);
    let against_f16 = speedup.map_or(String::new(), |speedup| format!(", {speedup:.2}× the speed of f16"));
    meter.report_noting(
        &work(&ways.fused, speedup),
        "fused",
        fused,
        &format!("{per_token:.0} B/token{against_f16}"),
    )?;
    if let Some(unfused) = &ways.unfused {
        meter.report(&work(unfused, None), "unfused", time_and_check(unfused).context("the chain")?, Some(fused))?;
    }
    Ok(())
}
