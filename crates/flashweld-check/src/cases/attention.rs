use flashweld::{DecodeAttention, DecodeOptions, Heads, PAGE_TOKENS, Plan};

use super::{HUGE_BATCH, heads_label, pages_past_i32, unless_too_large};
use crate::{Approx, Case, Failure, Rig, data::HostCache};

/// Spreads the scores enough that a few keys stand out and the running maximum keeps changing.
const QUERY_SIZE: f32 = 2.0;
/// The descriptor that most cases with a known answer share.
pub(super) const SMALL: DecodeAttention =
    DecodeAttention { tokens: 3, heads: heads(2, 1, 64), scale: 1.0, options: DecodeOptions::PLAIN };

pub(super) const fn heads(query: usize, kv: usize, dim: usize) -> Heads {
    Heads { query, kv, dim }
}

pub(super) fn cases() -> Vec<Case> {
    // Each list of lengths is one run of the same plan. A length of 0 is a token at no position.
    let random: [(Heads, &[&[usize]]); 10] = [
        (heads(8, 2, 128), &[&[1], &[63], &[64], &[65], &[0], &[3000], &[20_011], &[129]]),
        (heads(28, 4, 128), &[&[700], &[2]]),
        (heads(9, 3, 64), &[&[1, 63, 64, 65], &[2500, 0, 130, 1]]),
        (heads(2, 2, 8), &[&[70_001], &[5]]),
        (heads(16, 1, 256), &[&[65, 1000]]),
        (heads(71, 1, 64), &[&[1, 600]]),
        (heads(4, 1, 512), &[&[1500], &[64]]),
        (heads(6, 2, 80), &[&[200, 0, 1, 4097, 63]]),
        (heads(3, 3, 24), &[&[90, 1, 2, 3, 640, 0, 17, 128, 31]]),
        (heads(14, 2, 328), &[&[333]]),
    ];
    let random = random.map(|(heads, runs)| random_case(heads, runs.iter().map(|run| run.to_vec()).collect()));
    let ragged = DecodeAttention::new(heads(9, 3, 64), 4);
    let batch = DecodeAttention::new(heads(1, 1, 8), HUGE_BATCH);
    let special = [
        Case::new("attention: bad pages give NaN", move |device| ragged.plan(device), check_bad_pages),
        Case::new("attention: tokens of one sequence", move |device| ragged.plan(device), check_shared_sequence),
        Case::new("attention: a pool past 2^31 elements", move |device| ragged.plan(device), check_huge_pool),
        Case::new("attention: a batch of 65,536", move |device| batch.plan(device), check_huge_batch),
    ];
    random.into_iter().chain(special).chain(known_answers().map(Known::case)).collect()
}

pub(super) fn random_case(heads: Heads, runs: Vec<Vec<usize>>) -> Case {
    let descriptor = DecodeAttention::new(heads, runs[0].len());
    let longest = runs.iter().flatten().max().unwrap_or(&0);
    let name = format!("attention {} tokens={} keys={longest}", heads_label(heads), descriptor.tokens);
    let body = move |rig: &mut Rig, plan: &Plan<DecodeAttention>| {
        let caches: Vec<_> = runs.iter().map(|lengths| HostCache::random(heads, lengths, &mut rig.random)).collect();
        check(rig, plan, &caches, 0)
    };
    Case::new(name, move |device| descriptor.plan(device), body)
}

/// Attends to each cache in turn, with random queries and one workspace.
fn check(rig: &mut Rig, plan: &Plan<DecodeAttention>, caches: &[HostCache], skipped: usize) -> Result<(), Failure> {
    let DecodeAttention { tokens, heads, scale, .. } = *plan.descriptor();
    let mut workspace = rig.workspace(plan.workspace_bytes())?;
    for (run, cache) in caches.iter().enumerate() {
        let queries: Vec<f32> = (0..tokens * heads.widths()[0]).map(|_| QUERY_SIZE * rig.random.bell()).collect();
        let expected = cache.attend(&queries, scale, 1);
        let (queries, cache, mut output) =
            (rig.upload(&queries)?, cache.upload(rig, skipped)?, rig.output(expected.len())?);
        plan.run(&rig.stream, queries.view(), cache.view(), output.view_mut(), &mut workspace)?;
        rig.expect(&format!("output of run {run}"), &output, &expected)?;
    }
    Ok(())
}

fn check_bad_pages(rig: &mut Rig, plan: &Plan<DecodeAttention>) -> Result<(), Failure> {
    let mut caches =
        [(); 3].map(|()| HostCache::random(plan.descriptor().heads, &[1280, 100, 900, 70], &mut rig.random));
    let [first, second, _sound] = &mut caches;
    first.positions[0] = (first.table[0].len() * PAGE_TOKENS) as u32;
    first.table[2][7] = first.pages() as u32;
    first.table[3][1] = u32::MAX;
    // The offset of page 2²⁶ wraps to 0 in 32 bits.
    second.table[0][0] = 1 << 26;
    second.positions[3] = u32::MAX - 1;
    check(rig, plan, &caches, 0)
}

fn check_shared_sequence(rig: &mut Rig, plan: &Plan<DecodeAttention>) -> Result<(), Failure> {
    let mut cache = HostCache::random(plan.descriptor().heads, &[130], &mut rig.random);
    (cache.table, cache.positions) = (vec![cache.table[0].clone(); 4], vec![126, 127, 128, 129]);
    check(rig, plan, &[cache], 0)
}

fn check_huge_pool(rig: &mut Rig, plan: &Plan<DecodeAttention>) -> Result<(), Failure> {
    let heads = plan.descriptor().heads;
    let cache = HostCache::random(heads, &[300, 1, 64, 65], &mut rig.random);
    check(rig, plan, &[cache], pages_past_i32(heads)).map_err(unless_too_large)
}

/// Each token has one key, so its output is that key's value. The tokens share 97 pages to keep the pool small.
fn check_huge_batch(rig: &mut Rig, plan: &Plan<DecodeAttention>) -> Result<(), Failure> {
    let mut cache = HostCache::random(plan.descriptor().heads, &[1; 97], &mut rig.random);
    cache.table = cache.table.iter().cycle().take(HUGE_BATCH).cloned().collect();
    cache.positions = vec![0; HUGE_BATCH];
    check(rig, plan, &[cache], 0)
}

/// A case whose answer follows without a computer. It is compared with that answer and with the reference.
#[derive(Clone, Copy)]
struct Known {
    what: &'static str,
    descriptor: DecodeAttention,
    lengths: &'static [usize],
    /// By dimension.
    query: fn(usize) -> f32,
    /// By position, KV head and dimension.
    key: fn([usize; 3]) -> f32,
    value: fn([usize; 3]) -> f32,
    /// By token and head.
    answer: fn(usize, usize) -> f64,
}

fn known_answers() -> [Known; 7] {
    let unused_slots = Known {
        what: "unused slots hold NaN",
        descriptor: SMALL,
        lengths: &[48, 48, 128],
        query: |_| 0.0,
        key: |_| 1.0,
        value: |_| 1.0,
        answer: |_, _| 1.0,
    };
    [
        unused_slots,
        Known {
            what: "a row that sees no key",
            lengths: &[0, 0, 1],
            value: |_| 5.0,
            answer: |token, _| [0.0, 0.0, 5.0][token],
            ..unused_slots
        },
        Known {
            what: "causal alignment",
            lengths: &[3, 4, 1],
            value: |[position, ..]| position as f32,
            answer: |token, _| [1.0, 1.5, 0.0][token],
            ..unused_slots
        },
        Known {
            what: "scores far below zero",
            lengths: &[1, 70, 1000],
            query: |_| 32.0,
            key: |_| -32.0,
            value: |_| 3.0,
            answer: |_, _| 3.0,
            ..unused_slots
        },
        Known { what: "a sum past f16", lengths: &[4096; 3], value: |_| 100.0, answer: |_, _| 100.0, ..unused_slots },
        Known {
            what: "28 heads over 4",
            descriptor: DecodeAttention::new(heads(28, 4, 128), 1),
            lengths: &[70],
            value: |[_, kv_head, _]| kv_head as f32,
            answer: |_, head| (head / 7) as f64,
            ..unused_slots
        },
        Known {
            what: "the last of 80 dimensions",
            descriptor: DecodeAttention {
                tokens: 1,
                heads: heads(1, 1, 80),
                scale: 1.0,
                options: DecodeOptions::PLAIN,
            },
            lengths: &[2],
            query: |dim| f32::from(dim == 79),
            key: |[position, _, dim]| if (position, dim) == (1, 79) { 3f32.ln() } else { 0.0 },
            value: |[position, ..]| 4.0 * position as f32,
            answer: |_, _| 3.0,
        },
    ]
}

impl Known {
    fn case(self) -> Case {
        let name = format!("attention: {}", self.what);
        Case::new(name, move |device| self.descriptor.plan(device), move |rig, plan| self.check(rig, plan))
    }

    fn check(self, rig: &mut Rig, plan: &Plan<DecodeAttention>) -> Result<(), Failure> {
        // Storing ln 3 as f16 moves its answer by 5e-6.
        const ANSWER_ERROR: f64 = 2e-5;
        let DecodeAttention { tokens, heads, scale, .. } = self.descriptor;
        let cache =
            HostCache::new(heads, self.lengths, &mut rig.random, |_, at| (self.key)(at), |_, at| (self.value)(at));
        let elements = 0..tokens * heads.widths()[0];
        let queries: Vec<f32> = elements.clone().map(|index| (self.query)(index % heads.dim)).collect();
        let answer = |index: usize| (self.answer)(index / heads.widths()[0], index / heads.dim % heads.query);
        let answers: Vec<Approx> = elements.map(|index| Approx::relative(answer(index), ANSWER_ERROR)).collect();

        let (input, device_cache) = (rig.upload(&queries)?, cache.upload(rig, 0)?);
        let (mut output, mut workspace) = (rig.output(answers.len())?, rig.workspace(plan.workspace_bytes())?);
        plan.run(&rig.stream, input.view(), device_cache.view(), output.view_mut(), &mut workspace)?;
        rig.expect("output against the answer", &output, &answers)?;
        rig.expect("output against the reference", &output, &cache.attend(&queries, scale, 1))
    }
}
