//! The caches that each variant attends to.

use std::fmt;

use flashweld::{DecodeAttention, FIRST_TOKENS, NO_PAGE, NO_POSITION, PAGE_TOKENS, Side};
use flashweld_core::sampling::mix;

use super::QUERY_SIZE;
use crate::data::{HostCache, Random, Row};

/// The most sequences that a scenario's name lists.
const LISTED: usize = 6;

/// One call.
pub(super) struct Scenario {
    what: &'static str,
    sequences: Vec<Sequence>,
    sizes: Sizes,
}

#[derive(Clone, Copy)]
struct Sequence {
    length: usize,
    twist: Option<Twist>,
}

#[derive(Debug, Clone, Copy)]
enum Twist {
    /// It has fewer queries than it could.
    Padded,
    OwnPagePastPool,
    EarlierPageMissing,
    /// The offset of page 2²⁶ wraps to 0 in 32 bits.
    EarlierPageWraps,
    FirstTokensMissing,
    PastTable,
    FarPastTable,
}

/// The magnitudes of the values, and of the keys if they are coded.
#[derive(Clone, Copy)]
enum Sizes {
    Ordinary,
    Small,
    Large,
    /// Those of the values range over four decades, from page to page.
    Mixed,
}

pub(super) fn all(descriptor: &DecodeAttention, longest: usize, random: &mut Random) -> Vec<Scenario> {
    use Twist::*;
    let queries = descriptor.options.sequence_tokens;
    let plain = |lengths: &[usize]| lengths.iter().map(|&length| Sequence { length, twist: None }).collect::<Vec<_>>();
    let twisted = |length, twist| Sequence { length, twist: Some(twist) };
    // The queries of the last two lie on both sides of a page's edge.
    let edges = [63, 64, 65, 128, 129, 192 + queries, PAGE_TOKENS + queries / 2 + 2, 255 + queries.max(2)];
    let window_edges = descriptor.options.window.map_or(Vec::new(), |window| {
        [0, 1, FIRST_TOKENS - 1, FIRST_TOKENS, FIRST_TOKENS + queries, 63, 64, 65, 128 + queries / 2]
            .map(|hidden| window + hidden)
            .into()
    });
    let faults = [OwnPagePastPool, EarlierPageMissing, EarlierPageWraps, FirstTokensMissing, PastTable, FarPastTable];
    let groups = [
        ("short", plain(&[1, 2, 3, 4, 5, 20]), Sizes::Ordinary),
        ("page edges", plain(&edges), Sizes::Ordinary),
        ("window edges", plain(&window_edges), Sizes::Ordinary),
        ("ragged", [0, 700, 65, 333, 130].map(|length| twisted(length, Padded)).into(), Sizes::Ordinary),
        ("bad pages", faults.map(|fault| twisted(400, fault)).into(), Sizes::Ordinary),
        ("long", plain(&[longest]), Sizes::Ordinary),
        ("small", plain(&[300]), Sizes::Small),
        ("large", plain(&[300]), Sizes::Large),
        ("mixed sizes", plain(&[600]), Sizes::Mixed),
    ];
    let count = descriptor.tokens / queries;
    let mut scenarios = Vec::new();
    for (what, sequences, sizes) in groups {
        for chunk in sequences.chunks(count) {
            let mut sequences = chunk.to_vec();
            sequences.resize_with(count, || Sequence { length: random.within(0..140), twist: None });
            sequences.rotate_right(random.within(0..count));
            scenarios.push(Scenario { what, sequences, sizes });
        }
    }
    scenarios
}

impl Scenario {
    /// Its cache and its queries.
    pub fn draw(&self, descriptor: &DecodeAttention, random: &mut Random) -> (HostCache, Vec<f32>) {
        let DecodeAttention { tokens, heads, options, .. } = *descriptor;
        let key_size = match self.sizes {
            Sizes::Small if options.format.keys.is_coded() => 1.0 / 32.0,
            Sizes::Large if options.format.keys.is_coded() => 32.0,
            _ => 1.0,
        };
        let sizes = self.sizes;
        let rows = |random: &mut Random, Row { side, position, kv_head }: Row, elements: &mut [f32]| {
            let page = (position / PAGE_TOKENS * heads.kv + kv_head) as u32;
            let size = match (side, sizes) {
                (Side::Keys, _) => key_size,
                (_, Sizes::Ordinary) => 1.0,
                (_, Sizes::Small) => 1e-3,
                (_, Sizes::Large) => 1e3,
                (_, Sizes::Mixed) => 100f32.powf(uniform(page + 1)),
            };
            // Each coded row gets a norm of its own, and each page of keys a mean, so that another's would show.
            let is_coded = options.format.code(side).is_coded();
            let norm = if is_coded { random.factor() } else { 1.0 };
            let mean = f32::from(is_coded && side == Side::Keys);
            for (index, element) in (0..).zip(elements) {
                *element = size * (norm * random.bell() + mean * uniform(page << 10 | index));
            }
        };
        let lengths: Vec<usize> = self.sequences.iter().map(|sequence| sequence.length).collect();
        let mut cache = HostCache::new(descriptor, &lengths, random, rows);
        for (index, sequence) in self.sequences.iter().enumerate() {
            sequence.apply_twist(&mut cache, index, options.sequence_tokens, random);
        }
        let queries = (0..tokens * heads.widths()[0]).map(|_| QUERY_SIZE / key_size * random.bell()).collect();
        (cache, queries)
    }
}

impl Sequence {
    fn apply_twist(self, cache: &mut HostCache, index: usize, queries: usize, random: &mut Random) {
        let Some(twist) = self.twist else { return };
        let (row, positions) = (&mut cache.table[index], &mut cache.positions[index * queries..][..queries]);
        let own = self.length.saturating_sub(1) / PAGE_TOKENS;
        match twist {
            Twist::Padded => {
                let dropped = random.within(0..queries);
                positions.rotate_left(dropped);
                positions[queries - dropped..].fill(NO_POSITION);
            }
            Twist::OwnPagePastPool => row[own] = cache.pools.pages() as u32,
            Twist::EarlierPageMissing => row[own - 1] = NO_PAGE,
            Twist::EarlierPageWraps => row[1] = 1 << 26,
            Twist::FirstTokensMissing => cache.lost_first_tokens.push(index),
            Twist::PastTable => positions[queries - 1] = (row.len() * PAGE_TOKENS) as u32,
            Twist::FarPastTable => positions[queries - 1] = NO_POSITION - 1,
        }
    }
}

/// A number from -1 to 1 that `key` fixes.
fn uniform(key: u32) -> f32 {
    mix(key) as f32 / (1u32 << 31) as f32 - 1.0
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |&Sequence { length, twist }: &Sequence| match twist {
            Some(twist) => format!("{length} {twist:?}"),
            None => length.to_string(),
        };
        let listed: Vec<String> = self.sequences.iter().take(LISTED).map(describe).collect();
        write!(f, "{} [{}{}]", self.what, listed.join(", "), if self.sequences.len() > LISTED { ", …" } else { "" })
    }
}
