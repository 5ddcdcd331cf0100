//! `flashweld bench decode --recode`.

use std::cell::RefCell;

use anyhow::Result;
use flashweld::{Heads, KvFormat, NO_PAGE, PAGE_TOKENS, Recode, Recoding};
use flashweld_check::{
    Rig,
    data::{DevicePools, HostCache, Job, reversed},
};
use serde_json::json;

use crate::bench::{
    limits::Factors,
    meter::{Meter, Pace, Work, rotated, time},
};

/// About this many pages are compared with what they were.
const CHECKED_PAGES: usize = 4;

/// Times one call that encodes the whole pages of a cache's first sequence, and one that decodes them.
pub fn measure(
    meter: &Meter,
    rig: &Rig,
    heads: Heads,
    format: KvFormat,
    (cache, length): (&HostCache, usize),
) -> Result<()> {
    let pages = length / PAGE_TOKENS;
    let source = cache.pools.select(&cache.table[0][..pages]);
    let jobs: Vec<Job> = (0..pages as u32).map(|page| [page, page, NO_PAGE]).collect();
    let bytes = pages * (format.page_pair_bytes(heads) + format.exact().page_pair_bytes(heads));
    let (exact, coded) = (source.upload(rig, 0)?, DevicePools::unused(rig, (heads, format), pages, 0)?);
    let copies = rotated(bytes, |_| -> Result<_> { Ok(RefCell::new([exact.duplicate(rig)?, coded.duplicate(rig)?])) })?;

    let mut results = Vec::new();
    for (recoding, jobs) in [(Recoding::Encode, jobs.clone()), (Recoding::Decode, reversed(&jobs))] {
        let plan = Recode { jobs: pages, heads, format, recoding }.plan(rig.device())?;
        let jobs = rig.upload(jobs.as_flattened())?;
        let seconds = time(&rig.stream, Pace::BRISK, &copies, |pools| {
            let [exact, coded] = &mut *pools.borrow_mut();
            let (from, to) = if recoding == Recoding::Encode { (exact, coded) } else { (coded, exact) };
            plan.run(&rig.stream, jobs.view(), from.views(), to.views_mut())
        })?;
        results.push((format!("{recoding:?} pages").to_lowercase(), seconds, plan.explain()));
        if recoding == Recoding::Encode {
            // Decoding must write every row itself, and from pages that were encoded.
            for pools in &copies {
                let [exact, coded] = &mut *pools.borrow_mut();
                plan.run(&rig.stream, jobs.view(), exact.views(), coded.views_mut())?;
            }
            copies[0].borrow_mut()[0] = DevicePools::unused(rig, (heads, format.exact()), pages, 0)?;
        }
    }
    let decoded = source.download(rig, &copies[0].borrow()[0])?;
    for page in (0..pages).rev().step_by(pages.div_ceil(CHECKED_PAGES)) {
        source.expect_round_trip(rig, &decoded, format, page, 0)?;
    }

    let Heads { kv, dim, .. } = heads;
    for (op, seconds, kernel) in results {
        let work = Work {
            label: format!("{format} {op}, {pages} of {kv} × {dim}"),
            fields: json!({
                "op": op, "kv": format.to_string(), "kv_heads": kv, "head_dim": dim, "pages": pages, "kernel": kernel,
            }),
            bytes,
            operations: 0,
            factors: Factors::F32,
        };
        meter.report(&work, "fused", seconds, None)?;
    }
    Ok(())
}
