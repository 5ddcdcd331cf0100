//! Answers that are known without a computer.

use flashweld::{DecodeAttention, DecodeOptions, Heads, Side};

use super::{Call, TQ4, Variant, named_case};
use crate::{
    Approx, Case, Failure, Rig,
    data::{Decoder, HostCache, Random, Row},
};

/// The descriptor that most cases with a known answer share.
pub(in crate::cases) const SMALL: DecodeAttention =
    DecodeAttention { tokens: 3, heads: Heads { query: 2, kv: 1, dim: 64 }, scale: 1.0, options: DecodeOptions::PLAIN };

pub(super) fn cases() -> Vec<Case> {
    known_answers()
        .map(|known| named_case(known.descriptor, known.what, move |rig, decoder| known.check(rig, decoder)))
        .into()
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

fn known_answers() -> [Known; 11] {
    let unused_slots = Known {
        what: "unused slots hold nan",
        descriptor: SMALL,
        lengths: &[48, 48, 128],
        query: |_| 0.0,
        key: |_| 1.0,
        value: |_| 1.0,
        answer: |_, _| 1.0,
    };
    [
        unused_slots,
        Known { descriptor: Variant::new("bf16", [8, 2, 128], 3, 1).descriptor, ..unused_slots },
        Known { descriptor: TQ4, lengths: &[48], ..unused_slots },
        Known { descriptor: Variant::new("tq8,tq4", [32, 2, 128], 2, 1).descriptor, lengths: &[48, 2], ..unused_slots },
        Known {
            what: "zero and tiny rows",
            descriptor: TQ4,
            lengths: &[600],
            query: |_| 1.0,
            key: |[position, ..]| if position < 256 { 0.0 } else { 1e-30 },
            value: |[position, ..]| if position < 256 { 0.0 } else { 1e-30 },
            answer: |_, _| 0.0,
        },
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
            descriptor: Variant::new("f16", [28, 4, 128], 1, 1).descriptor,
            lengths: &[70],
            value: |[_, kv_head, _]| kv_head as f32,
            answer: |_, head| (head / 7) as f64,
            ..unused_slots
        },
        Known {
            what: "the last of 80 dimensions",
            descriptor: DecodeAttention { tokens: 1, heads: Heads { query: 1, kv: 1, dim: 80 }, ..SMALL },
            lengths: &[2],
            query: |dim| f32::from(dim == 79),
            key: |[position, _, dim]| if (position, dim) == (1, 79) { 3f32.ln() } else { 0.0 },
            value: |[position, ..]| 4.0 * position as f32,
            answer: |_, _| 3.0,
        },
    ]
}

impl Known {
    fn check(self, rig: &mut Rig, decoder: &Decoder) -> Result<(), Failure> {
        // Storing ln 3 as f16 moves its answer by 5e-6.
        const ANSWER_ERROR: f64 = 2e-5;
        let DecodeAttention { heads, options, .. } = self.descriptor;
        let rows = |_: &mut Random, Row { side, position, kv_head }: Row, elements: &mut [f32]| {
            let element = if side == Side::Keys { self.key } else { self.value };
            elements.iter_mut().enumerate().for_each(|(dim, slot)| *slot = element([position, kv_head, dim]));
        };
        let cache = HostCache::new(&self.descriptor, self.lengths, &mut rig.random, rows);
        let queries: Vec<f32> = (0..decoder.elements()).map(|index| (self.query)(index % heads.dim)).collect();
        let call = Call::new(rig, decoder, &cache, &queries, 0)?;
        let output = call.check(rig, decoder, &mut decoder.operands(rig, &queries)?)?;

        let answer = |(index, expected): (usize, &Approx)| {
            let answer = (self.answer)(index / heads.widths()[0], index / heads.dim % heads.query);
            Approx::relative(answer, ANSWER_ERROR).widened(if options.format.is_coded() {
                expected.allowance
            } else {
                0.0
            })
        };
        let answers: Vec<Approx> = call.expected.iter().enumerate().map(answer).collect();
        rig.expect_values("output against the answer", &output, &answers)
    }
}
