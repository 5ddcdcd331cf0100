//! [`DecodeAttention`]. Lengths and tables are run-time data, so each descriptor goes through many scenarios.

mod known;
mod quality;
mod scenarios;
mod variants;

use flashweld::{DecodeAttention, DecodeOptions, KvCode, Side};
pub(super) use known::SMALL;
use scenarios::Scenario;
use variants::{TQ4, Variant};
pub(super) use variants::{coded_shapes, random_case};

use super::{HUGE_BATCH, flags, heads_label, pages_past_i32, same_bits, unless_too_large};
use crate::{
    Approx, Case, Failure, Rig,
    data::{DecodeOperands, Decoder, DeviceCache, HostCache, plain_rows},
};

/// Spreads the scores enough that a few keys stand out and the running maximum keeps changing.
const QUERY_SIZE: f32 = 2.0;
/// The most products of keys' elements that the reference works out for one sequence.
const BUDGET: usize = 1 << 24;

pub(super) fn cases() -> Vec<Case> {
    let batch = Variant::new("f16", [1, 1, 8], HUGE_BATCH, 1).descriptor;
    let ragged = Variant::new("f16", [9, 3, 64], 4, 1).descriptor;
    let special = [
        named_case(TQ4, "a pool past 2^31 elements", check_huge_pool),
        named_case(ragged, "a pool past 2^31 elements", check_huge_pool),
        named_case(ragged, "tokens of one sequence", check_shared_sequence),
        named_case(batch, "a batch of 65,536", check_huge_batch),
    ];
    let variants = variants::all().into_iter().map(Variant::case);
    variants.chain(special).chain(quality::cases()).chain(known::cases()).collect()
}

fn named_case(
    descriptor: DecodeAttention,
    what: &str,
    body: impl Fn(&mut Rig, &Decoder) -> Result<(), Failure> + Clone + Send + Sync + 'static,
) -> Case {
    let name = format!("decode: {} {what}", descriptor.options.format);
    Case::new(name, move |device| Decoder::plan(device, descriptor), body)
}

impl Variant {
    fn case(self) -> Case {
        let Self { descriptor, longest, chain } = self;
        let DecodeAttention { tokens, heads, options, .. } = descriptor;
        let DecodeOptions { format, sequence_tokens: queries, window, soft_cap, sinks, .. } = options;
        let window = window.map_or(String::new(), |window| format!(" window={window}"));
        let options = flags([(soft_cap.is_some(), "cap"), (sinks, "sinks"), (chain, "chain")]);
        let (heads, sequences) = (heads_label(heads), tokens / queries);
        let name = format!("decode: {format} {heads} sequences={sequences} queries={queries}{window}{options}");
        let unfused = DecodeAttention { options: DecodeOptions { unfused: true, ..descriptor.options }, ..descriptor };
        let plan = move |device: &_| {
            Ok((Decoder::plan(device, descriptor)?, chain.then(|| Decoder::plan(device, unfused)).transpose()?))
        };
        Case::new(name, plan, move |rig, (fused, chain)| check_scenarios(rig, fused, chain.as_ref(), longest))
    }
}

/// Goes through every scenario on one workspace, and reports each that fails.
fn check_scenarios(rig: &mut Rig, fused: &Decoder, chain: Option<&Decoder>, longest: usize) -> Result<(), Failure> {
    let zeros = vec![0.0; fused.elements()];
    let mut operands = fused.operands(rig, &zeros)?;
    let mut faults = Vec::new();
    for scenario in scenarios::all(fused.descriptor(), longest, &mut rig.random) {
        let Err(failure) = check_scenario(rig, fused, chain, &scenario, &mut operands) else { continue };
        faults.push(format!("{scenario}: {failure}"));
        if !matches!(failure, Failure::Mismatch(_)) {
            break;
        }
    }
    if faults.is_empty() {
        return Ok(());
    }
    Err(Failure::Mismatch(format!("{} scenarios failed\n      {}", faults.len(), faults.join("\n      "))))
}

fn check_scenario(
    rig: &mut Rig,
    fused: &Decoder,
    chain: Option<&Decoder>,
    scenario: &Scenario,
    operands: &mut DecodeOperands,
) -> Result<(), Failure> {
    let (cache, queries) = scenario.draw(fused.descriptor(), &mut rig.random);
    let call = Call::new(rig, fused, &cache, &queries, 0)?;
    operands.set_queries(rig, &queries)?;
    let output = call.check(rig, fused, operands)?;
    let Some(chain) = chain else { return Ok(()) };

    let in_chain = |failure| Failure::Mismatch(format!("the chain: {failure}"));
    let chained = call.check(rig, chain, &mut chain.operands(rig, &queries)?).map_err(in_chain)?;
    let beside = |(&expected, &chained): (&Approx, &f32)| {
        let is_compared = expected.allowance < Approx::FINITE.allowance;
        if is_compared { Approx::exact(chained).widened(2.0 * expected.allowance) } else { expected }
    };
    let expected: Vec<Approx> = call.expected.iter().zip(&chained).map(beside).collect();
    let against = |failure| Failure::Mismatch(format!("against the chain: {failure}"));
    fused.expect(rig, &cache.positions, &output, &expected).map_err(against)
}

/// A cache on the device, and what attention to it should give.
struct Call<'a> {
    positions: &'a [u32],
    cache: DeviceCache,
    expected: Vec<Approx>,
}

impl<'a> Call<'a> {
    fn new(
        rig: &Rig,
        decoder: &Decoder,
        host: &'a HostCache,
        queries: &[f32],
        skipped_pages: usize,
    ) -> Result<Self, Failure> {
        let (cache, decoded) = host.upload(rig, decoder, skipped_pages)?;
        let expected = host.attend(decoder.descriptor(), [decoded.as_ref().unwrap_or(&host.pools); 2], queries, BUDGET);
        Ok(Self { positions: &host.positions, cache, expected })
    }

    /// Returns the output if it is right, and a second run repeats it.
    fn check(&self, rig: &Rig, decoder: &Decoder, operands: &mut DecodeOperands) -> Result<Vec<f32>, Failure> {
        let mut run = || {
            decoder.run(&rig.stream, &self.cache, operands)?;
            operands.take_output(rig)
        };
        let output = run()?;
        decoder.expect(rig, self.positions, &output, &self.expected)?;
        same_bits("the second run", &run()?, &output)?;
        Ok(output)
    }
}

/// Attends with random queries.
fn check_cache(rig: &mut Rig, decoder: &Decoder, cache: &HostCache, skipped_pages: usize) -> Result<(), Failure> {
    let queries: Vec<f32> = (0..decoder.elements()).map(|_| QUERY_SIZE * rig.random.bell()).collect();
    let call = Call::new(rig, decoder, cache, &queries, skipped_pages)?;
    call.check(rig, decoder, &mut decoder.operands(rig, &queries)?).map(drop)
}

fn check_shared_sequence(rig: &mut Rig, decoder: &Decoder) -> Result<(), Failure> {
    let mut cache = HostCache::new(decoder.descriptor(), &[130], &mut rig.random, plain_rows);
    (cache.table, cache.positions) = (vec![cache.table[0].clone(); 4], vec![126, 127, 128, 129]);
    check_cache(rig, decoder, &cache, 0)
}

/// A pool counts two bytes as an element.
fn check_huge_pool(rig: &mut Rig, decoder: &Decoder) -> Result<(), Failure> {
    let DecodeAttention { tokens, heads, options, .. } = *decoder.descriptor();
    let cache = HostCache::new(decoder.descriptor(), &[300, 1, 64, 65][..tokens], &mut rig.random, plain_rows);
    let [exact, coded] = [KvCode::F16, options.format.values].map(|code| code.part_bytes(Side::Values, heads.dim));
    check_cache(rig, decoder, &cache, (pages_past_i32(heads) * exact).div_ceil(coded)).map_err(unless_too_large)
}

/// Each token has one key, so its output is that key's value. The tokens share 97 pages to keep the pool small.
fn check_huge_batch(rig: &mut Rig, decoder: &Decoder) -> Result<(), Failure> {
    let mut cache = HostCache::new(decoder.descriptor(), &[1; 97], &mut rig.random, plain_rows);
    cache.table = cache.table.iter().cycle().take(HUGE_BATCH).cloned().collect();
    cache.positions = vec![0; HUGE_BATCH];
    check_cache(rig, decoder, &cache, 0)
}
