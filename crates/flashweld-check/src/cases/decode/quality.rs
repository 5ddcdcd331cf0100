//! What a coded cache must keep of exact attention.

use flashweld::{DecodeAttention, Rope, RopePairing, Side};

use super::{BUDGET, Call, TQ4, Variant, named_case};
use crate::{
    Approx, Case, Failure, Rig,
    data::{Decoder, HostCache, Random, Row, plain_rows},
    reference,
};

const BIAS_NORM: f32 = 600.0;
const BIASED_LENGTH: usize = 2000;
/// The error with the bias may be this many times that without it.
const BIAS_COST: f64 = 2.0;
const HAYSTACK: usize = 131_072;
const NEEDLE: usize = 77_777;

pub(super) fn cases() -> Vec<Case> {
    let cases = |descriptor| {
        [
            named_case(descriptor, "key bias", |rig, decoder| check_bias(rig, decoder, false)),
            named_case(descriptor, "key bias before rope", |rig, decoder| check_bias(rig, decoder, true)),
            named_case(descriptor, "a planted key", check_planted_key),
        ]
    };
    [TQ4, Variant::new("tq3", [8, 2, 128], 1, 1).descriptor].into_iter().flat_map(cases).collect()
}

/// Compares the error that coding the keys causes with and without a large bias that they share. Before RoPE the bias
/// lies in the slowest eighth of the pairs, where the queries are zero so that both caches give the same scores.
fn check_bias(rig: &mut Rig, decoder: &Decoder, before_rope: bool) -> Result<(), Failure> {
    let descriptor = decoder.descriptor();
    let dim = descriptor.heads.dim;
    let rope = Rope { pairing: RopePairing::Adjacent, rotary_dim: dim };
    let (frequencies, unbiased) = (rope.frequencies(10_000.0), if before_rope { dim - dim / 8 } else { 0 });
    let mut bias = rig.random.bells(dim);
    bias[..unbiased].fill(0.0);
    let factor = BIAS_NORM / bias.iter().map(|element| element * element).sum::<f32>().sqrt();
    let mut queries = rig.random.bells(decoder.elements());
    if before_rope {
        queries.chunks_mut(dim).for_each(|query| query[unbiased..].fill(0.0));
    }

    let seed = rig.random.within(0..1 << 30) as u64;
    let error = |factor: f32| -> Result<f64, Failure> {
        let rows = |random: &mut Random, row: Row, elements: &mut [f32]| {
            plain_rows(random, row, elements);
            if row.side == Side::Keys {
                let mut bias: Vec<Approx> = bias.iter().map(|element| Approx::exact(element * factor)).collect();
                reference::rotate(&mut bias, rope, &frequencies, if before_rope { row.position as u32 } else { 0 });
                elements.iter_mut().zip(bias).for_each(|(element, bias)| *element += bias.value as f32);
            }
        };
        let host = HostCache::new(descriptor, &[BIASED_LENGTH], &mut Random::new(seed), rows);
        let (cache, decoded) = host.upload(rig, decoder, 0)?;
        // Exact keys beside the coded values leave only the keys' error.
        let exact = host.attend(descriptor, [&host.pools, decoded.as_ref().unwrap_or(&host.pools)], &queries, BUDGET);
        let mut operands = decoder.operands(rig, &queries)?;
        decoder.run(&rig.stream, &cache, &mut operands)?;
        let output = operands.take_output(rig)?.into_iter().map(f64::from);
        Ok(reference::squared_distance(output, exact.iter().map(|exact| exact.value)).sqrt())
    };
    rig.expect_at_most("the error with the bias", error(factor)?, BIAS_COST * error(0.0)?)
}

/// One key points along the query, and outweighs all the others by e¹⁰, so the output is its value.
fn check_planted_key(rig: &mut Rig, decoder: &Decoder) -> Result<(), Failure> {
    let DecodeAttention { heads, options, .. } = *decoder.descriptor();
    let query: Vec<f32> = (0..heads.dim).map(|_| rig.random.pick(&[-1.0, 1.0])).collect();
    let rows = |random: &mut Random, row: Row, elements: &mut [f32]| match (row.side, row.position) {
        (Side::Keys, NEEDLE) => elements.iter_mut().zip(&query).for_each(|(element, q)| *element = 2.0 * q),
        _ => plain_rows(random, row, elements),
    };
    let host = HostCache::new(decoder.descriptor(), &[HAYSTACK], &mut rig.random, rows);
    let queries = query.repeat(heads.query);
    let output =
        Call::new(rig, decoder, &host, &queries, 0)?.check(rig, decoder, &mut decoder.operands(rig, &queries)?)?;
    let page = host.table[0][NEEDLE / flashweld::PAGE_TOKENS] as usize;
    for (head, output) in output.chunks(heads.dim).enumerate() {
        let value =
            host.pools.floats(page, Row { side: Side::Values, position: NEEDLE, kv_head: head / heads.group() });
        let error = reference::squared_distance(output.iter().copied().map(f64::from), value.iter().copied());
        let limit = reference::ROW_MARGIN * reference::Coder::new(options.format.values).squared_error(&value);
        rig.expect_at_most(&format!("head {head}'s squared distance from the planted value"), error, limit)?;
    }
    Ok(())
}
