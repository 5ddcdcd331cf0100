//! `flashweld bench decode`.

use anyhow::Context;
use flashweld::{DecodeAttention, Device, Heads, Plan, f16};
use flashweld_check::{Rig, data::HostCache};
use serde_json::json;

use super::meter::{Meter, Pace, Work, plan_all, require_size, rotated, time};

/// About this many heads of a result are compared with the reference.
const CHECKED_HEADS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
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
    /// The sequences, each with one query.
    #[arg(long, value_delimiter = ',', default_value = "1", value_name = "N,…")]
    sequences: Vec<usize>,
    /// Print a line of JSON for each result.
    #[arg(long)]
    json: bool,
}

pub fn run(device: &Device, args: &Args) -> anyhow::Result<()> {
    let heads = Heads { query: args.heads, kv: args.kv_heads, dim: args.head_dim };
    let plans = plan_all(&args.sequences, |&tokens| DecodeAttention::new(heads, tokens).plan(device))?;
    let longest = args.length.iter().copied().fold(0, u32::max) as usize;
    plans.iter().try_for_each(|plan| require_size(cache_bytes(plan.descriptor(), longest)))?;
    let (meter, mut rig) = (Meter::new(device, args.json)?, Rig::aligned(device, 0)?);
    for plan in &plans {
        for &length in &args.length {
            measure(&meter, &mut rig, plan, length as usize).with_context(|| format!("attention to {length} keys"))?;
        }
    }
    Ok(())
}

fn cache_bytes(attention: &DecodeAttention, length: usize) -> usize {
    (2 * attention.heads.widths()[1] * size_of::<f16>() * attention.tokens).saturating_mul(length)
}

fn measure(meter: &Meter, rig: &mut Rig, plan: &Plan<DecodeAttention>, length: usize) -> anyhow::Result<()> {
    let DecodeAttention { tokens, heads, scale, .. } = *plan.descriptor();
    let (Heads { query, kv, dim }, query_width) = (heads, heads.widths()[0]);
    let work = Work {
        label: format!("decode {query}/{kv} × {dim}, {length} keys, n={tokens}"),
        fields: json!({
            "op": "decode", "heads": query, "kv_heads": kv, "head_dim": dim, "length": length, "sequences": tokens,
            "kernel": plan.explain(),
        }),
        bytes: cache_bytes(plan.descriptor(), length),
        operations: (4 * query_width * tokens).saturating_mul(length),
    };
    let cache = HostCache::random(heads, &vec![length; tokens], &mut rig.random);
    let queries = rig.random.bells(tokens * query_width);
    let expected = cache.attend(&queries, scale, (tokens * query / CHECKED_HEADS) | 1);

    let (stream, queries, copies) =
        (&rig.stream, rig.upload(&queries)?, rotated(work.bytes, |_| cache.upload(rig, 0))?);
    let (mut output, mut workspace) = (rig.output(expected.len())?, rig.workspace(plan.workspace_bytes())?);
    let seconds = time(stream, Pace::THOROUGH, &copies, |cache| {
        plan.run(stream, queries.view(), cache.view(), output.view_mut(), &mut workspace)
    })?;
    rig.expect("output", &output, &expected)?;
    Ok(meter.report(&work, "fused", seconds, None)?)
}
