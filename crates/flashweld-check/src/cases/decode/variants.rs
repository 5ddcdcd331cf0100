//! The descriptors that are compiled.

use flashweld::{DecodeAttention, DecodeOptions, Heads, KvCode, KvFormat};

use crate::{Case, data::Random};

/// One query over a cache of four bits, which several cases share.
pub(super) const TQ4: DecodeAttention = DecodeAttention {
    tokens: 1,
    heads: Heads { query: 8, kv: 2, dim: 128 },
    scale: std::f32::consts::FRAC_1_SQRT_2 / 8.0,
    options: DecodeOptions { format: KvFormat::both(KvCode::Tq4), ..DecodeOptions::PLAIN },
};

#[derive(Clone, Copy)]
pub(super) struct Variant {
    pub descriptor: DecodeAttention,
    /// The length of its longest sequence.
    pub longest: usize,
    /// Whether the unfused chain runs beside it.
    pub chain: bool,
}

pub(super) fn all() -> Vec<Variant> {
    let new = Variant::new;
    vec![
        Variant { descriptor: TQ4, longest: 40_011, chain: true },
        new("tq3", [8, 2, 128], 1, 1),
        new("tq5", [14, 2, 128], 3, 1),
        new("tq6", [2, 2, 128], 2, 4),
        new("tq8", [8, 2, 128], 2, 1).longest(20_011),
        new("tq8,tq4", [32, 2, 128], 2, 1),
        new("f16,tq4", [8, 2, 128], 2, 3).chain(),
        new("tq4,bf16", [8, 2, 64], 2, 2).chain(),
        new("tq4", [6, 2, 64], 4, 1),
        new("tq4", [8, 2, 128], 3, 16),
        new("tq4", [8, 2, 256], 2, 1),
        new("tq4", [4, 1, 512], 1, 2),
        new("tq3,tq5", [14, 2, 80], 2, 3).chain(),
        new("tq6,tq3", [2, 2, 96], 3, 8),
        new("tq5,tq8", [8, 2, 192], 2, 1),
        new("tq8,tq6", [16, 1, 512], 1, 1),
        new("tq3,tq6", [16, 1, 256], 1, 16),
        new("tq4,f16", [2, 2, 16], 2, 1).longest(70_001),
        new("tq4", [8, 2, 64], 100, 1),
        new("tq4", [8, 2, 128], 2, 1).window(37),
        new("tq4", [8, 2, 64], 2, 7).window(200).sinks(),
        new("tq8,tq4", [8, 2, 128], 2, 4).window(1000).cap(5.0),
        new("tq4", [4, 2, 256], 1, 1).cap(30.0).sinks(),
        new("bf16,tq8", [2, 2, 96], 3, 2).window(1),
        new("bf16", [8, 2, 128], 3, 1).longest(20_011),
        new("bf16", [2, 2, 256], 2, 2).window(200),
        new("f16,bf16", [14, 2, 64], 2, 5),
        new("f16", [8, 2, 128], 2, 16).chain(),
        new("f16", [2, 1, 64], 1, 1).cap(0.01),
        new("f16", [14, 2, 64], 3, 4).window(37).cap(5.0).sinks(),
        new("f16", [8, 2, 128], 1, 1).longest(20_011),
        new("f16", [28, 4, 128], 1, 1),
        new("f16", [9, 3, 64], 4, 1),
        new("f16", [2, 2, 8], 1, 1).longest(70_001),
        new("f16", [16, 1, 256], 2, 1),
        new("f16", [71, 1, 64], 2, 1),
        new("f16", [4, 1, 512], 1, 1),
        new("f16", [6, 2, 80], 5, 1).longest(4097),
        new("f16", [3, 3, 24], 9, 1),
        new("f16", [14, 2, 328], 1, 1),
    ]
}

/// The KV heads and the format of each coded cache that the variants compile kernels for.
pub(in crate::cases) fn coded_shapes() -> Vec<(Heads, KvFormat)> {
    let mut shapes = Vec::new();
    for Variant { descriptor: DecodeAttention { heads, options, .. }, .. } in all() {
        let shape = (Heads { query: heads.kv, ..heads }, options.format);
        if options.format.is_coded() && !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    shapes
}

pub(in crate::cases) fn random_case(random: &mut Random) -> Case {
    let format = KvFormat { keys: random.pick(&KvCode::ALL), values: random.pick(&KvCode::ALL) };
    let (kv, step) = (random.within(1..3), if format.is_coded() { 16 } else { 8 });
    let heads = [kv * random.within(1..8), kv, step * random.within(1..160 / step + 1)];
    let (most, window) = (random.pick(&[1, 4, 16]), random.within(1..300));
    let mut variant = Variant::new(&format.to_string(), heads, random.within(2..5), random.within(1..most + 1));
    let options = &mut variant.descriptor.options;
    options.window = random.pick(&[None, Some(window)]);
    options.soft_cap = random.pick(&[None, None, Some(5.0)]);
    options.sinks = random.pick(&[false, true]);
    variant.longest(random.within(1..1000)).case()
}

impl Variant {
    pub fn new(format: &str, [query, kv, dim]: [usize; 3], sequences: usize, queries: usize) -> Self {
        let format = format.parse().expect("the table names its formats rightly");
        let options = DecodeOptions { format, sequence_tokens: queries, ..DecodeOptions::PLAIN };
        let descriptor =
            DecodeAttention { options, ..DecodeAttention::new(Heads { query, kv, dim }, sequences * queries) };
        Self { descriptor, longest: 3000, chain: false }
    }

    fn longest(self, longest: usize) -> Self {
        Self { longest, ..self }
    }

    fn chain(self) -> Self {
        Self { chain: true, ..self }
    }

    fn window(mut self, window: usize) -> Self {
        self.descriptor.options.window = Some(window);
        self
    }

    fn cap(mut self, cap: f32) -> Self {
        self.descriptor.options.soft_cap = Some(cap);
        self
    }

    fn sinks(mut self) -> Self {
        self.descriptor.options.sinks = true;
        self
    }
}
