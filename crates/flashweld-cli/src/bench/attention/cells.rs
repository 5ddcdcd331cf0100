//! The shapes that `flashweld bench attention` times, and the ways in which it runs each.

use std::num::ParseIntError;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use flashweld::{Algorithm, Attention, DeviceKind, Dtype, Mask, MaskKind, Switch, Window};

use super::modes::{Mode, STRATEGIES};

const DTYPES: &[(&str, Dtype)] = &[("f32", Dtype::F32), ("f16", Dtype::F16), ("bf16", Dtype::BF16)];
const ALGORITHMS: &[(&str, Algorithm)] =
    &[("naive", Algorithm::Naive), ("tiled", Algorithm::Tiled), ("flash", Algorithm::Flash)];
const SWITCHES: &[(&str, Switch)] = &[("auto", Switch::Auto), ("on", Switch::On), ("off", Switch::Off)];
const MASKS: &[(&str, MaskKind)] = &[("boolean", MaskKind::Boolean), ("bias", MaskKind::Bias)];
const PRESETS: [&str; 4] = ["small", "medium", "large", "very large"];

/// The tokens of a batch and the width of all heads, unless they are given, and the length of each preset.
struct Scale {
    tokens: usize,
    width: usize,
    presets: [usize; 4],
}

const FULL_SCALE: Scale = Scale { tokens: 16_384, width: 2048, presets: [512, 2048, 8192, 32_768] };
const CPU_PRESET_SCALE: Scale = Scale { tokens: 1024, width: 256, presets: [64, 256, 1024, 4096] };

/// An algorithm, subtiling and pipelining.
pub type Way = (Algorithm, Switch, Switch);

/// What gains are measured against.
pub const BASELINE: Way = (Algorithm::Flash, Switch::Off, Switch::Off);

#[derive(clap::Args)]
pub struct Cells {
    /// The elements of a head, or of a key and of a value, as in 192/128 [default: 128]
    #[arg(long, value_delimiter = ',', value_name = "N,…", value_parser = head_dims)]
    head_dim: Vec<[usize; 2]>,
    /// The keys of each sequence [default: 4096]
    #[arg(long, value_delimiter = ',', value_name = "N,…")]
    length: Vec<usize>,
    /// Whether a query sees only its own key and earlier ones [default: no]
    #[arg(long, value_delimiter = ',', value_name = "WHICH,…", value_parser = one_of(&[("no", false), ("yes", true)]))]
    causal: Vec<bool>,
    /// How attention is computed [default: flash]
    #[arg(long, value_delimiter = ',', value_name = "NAME,…", value_parser = one_of(ALGORITHMS))]
    algorithm: Vec<Algorithm>,
    /// Whether flash splits a tile of queries into subtiles [default: auto]
    #[arg(long, value_delimiter = ',', value_name = "SWITCH,…", value_parser = one_of(SWITCHES))]
    subtiling: Vec<Switch>,
    /// Whether flash overlaps loads, products and softmax [default: auto]
    #[arg(long, value_delimiter = ',', value_name = "SWITCH,…", value_parser = one_of(SWITCHES))]
    pipelining: Vec<Switch>,
    /// Time head dimensions 64, 128 and 256 at lengths 1,024, 4,096 and 16,384, causal and not.
    #[arg(long, conflicts_with_all = ["head_dim", "length", "causal"])]
    pub grid: bool,
    /// Time the backward pass, which counts as 2.5 times the work.
    #[arg(long, conflicts_with_all = ["algorithm", "quantized"])]
    pub backward: bool,
    /// Whether the backward pass is one kernel, where there is one for the call.
    #[arg(long, default_value = "auto", value_name = "SWITCH", value_parser = one_of(SWITCHES), requires = "backward")]
    one_pass: Switch,
    /// Let that kernel sum in any order.
    #[arg(long, requires = "backward")]
    unordered: bool,
    /// Time floats and then these strategies, quantizing included: int8 or int4, then any of -tensor, -blockN,
    /// -(a)symmetric, -(un)rotated, -uncentred and -centredN. A/B/C gives queries, keys and values one each, or `float`.
    /// With no list, it times a table of them.
    #[arg(
        long, value_delimiter = ',', value_name = "STRATEGY,…", value_parser = Mode::quantized,
        num_args = 0.., default_missing_values = STRATEGIES, conflicts_with = "algorithm"
    )]
    quantized: Vec<Mode>,
    /// The type of the inputs and the output.
    #[arg(long, default_value = "bf16", value_parser = one_of(DTYPES))]
    pub dtype: Dtype,
    /// The query heads [default: a width of 2,048]
    #[arg(long, value_name = "N")]
    heads: Option<usize>,
    /// The key and value heads [default: as many]
    #[arg(long, value_name = "N")]
    kv_heads: Option<usize>,
    /// The sequences [default: 16,384 keys in all]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The queries of each sequence, of which the last is at the last key [default: the length]
    #[arg(long, value_name = "N")]
    queries: Option<usize>,
    /// The keys that a query sees on either side of its own, or only before it if it is causal.
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// The bound of the scores.
    #[arg(long, value_name = "X")]
    soft_cap: Option<f32>,
    /// The chance that a probability is dropped.
    #[arg(long, value_name = "X")]
    dropout: Option<f32>,
    /// Add a dense mask of queries × keys, which all sequences and heads share.
    #[arg(long, value_parser = one_of(MASKS))]
    mask: Option<MaskKind>,
    /// Give each head a mask of its own.
    #[arg(long, requires = "mask")]
    mask_per_head: bool,
}

/// A call, whichever way it is run.
pub struct Shape {
    pub preset: Option<&'static str>,
    /// The queries and the keys of each sequence.
    pub lengths: [usize; 2],
    pub descriptor: Attention,
}

impl Cells {
    fn shows_presets(&self) -> bool {
        let Self { head_dim, length, causal, algorithm, subtiling, pipelining, grid, .. } = self;
        !grid
            && self.quantized.is_empty()
            && head_dim.len() + length.len() + causal.len() + algorithm.len() + subtiling.len() + pipelining.len() == 0
    }

    pub fn shapes(&self, kind: DeviceKind) -> Vec<Shape> {
        if self.shows_presets() {
            let scale = if kind == DeviceKind::Cpu { &CPU_PRESET_SCALE } else { &FULL_SCALE };
            let preset = |(name, length)| Shape { preset: Some(name), ..self.shape(scale, [128; 2], length, false) };
            return PRESETS.into_iter().zip(scale.presets).map(preset).collect();
        }
        let cells = if self.grid {
            product(&[[64; 2], [128; 2], [256; 2]], &[1024, 4096, 16_384], &[false, true])
        } else {
            product(or(&self.head_dim, &[[128; 2]]), or(&self.length, &[4096]), or(&self.causal, &[false]))
        };
        cells.into_iter().map(|(dims, length, causal)| self.shape(&FULL_SCALE, dims, length, causal)).collect()
    }

    fn shape(&self, scale: &Scale, [qk_dim, v_dim]: [usize; 2], length: usize, causal: bool) -> Shape {
        let fitting = |total: usize, each: usize| ((total + each / 2) / each.max(1)).max(1);
        let (heads, batch) =
            (self.heads.unwrap_or(fitting(scale.width, v_dim)), self.batch.unwrap_or(fitting(scale.tokens, length)));
        let lengths = [self.queries.unwrap_or(length), length];
        let head_stride = if self.mask_per_head { lengths[0].saturating_mul(length) } else { 0 };
        let descriptor = Attention {
            v_dim,
            kv_heads: self.kv_heads.unwrap_or(heads),
            window: Window { before: self.window, after: if causal { Some(0) } else { self.window } },
            soft_cap: self.soft_cap,
            dropout: self.dropout,
            mask: self.mask.map(|kind| Mask { kind, covers: lengths, strides: [0, head_stride, length, 1] }),
            ..Attention::new(self.dtype, batch, lengths, heads, qk_dim)
        };
        Shape { preset: None, lengths, descriptor }
    }

    pub fn modes(&self) -> Vec<Mode> {
        let backward = Mode::Backward { one_pass: self.one_pass, unordered: self.unordered };
        [&[if self.backward { backward } else { Mode::Forward }], &self.quantized[..]].concat()
    }

    pub fn ways(&self) -> Vec<Way> {
        use Switch::{Auto, Off, On};
        let unswitched = |algorithm| vec![(algorithm, Auto, Auto)];
        if self.shows_presets() {
            let forced = product(&[Algorithm::Flash], &[Off, On], &[Off, On]);
            let [naive, tiled, flash] = [Algorithm::Naive, Algorithm::Tiled, Algorithm::Flash].map(unswitched);
            return [naive, tiled, forced, flash][if self.backward { 2 } else { 0 }..].concat();
        }
        let ways = |&algorithm| match algorithm {
            Algorithm::Flash => product(&[algorithm], or(&self.subtiling, &[Auto]), or(&self.pipelining, &[Auto])),
            Algorithm::Naive | Algorithm::Tiled => unswitched(algorithm),
        };
        or(&self.algorithm, &[Algorithm::Flash]).iter().flat_map(ways).collect()
    }
}

impl Shape {
    pub fn is_causal(&self) -> bool {
        self.descriptor.window.after == Some(0)
    }

    /// The multiplications and additions of the scores inside the window. As is usual, a causal diagonal counts half.
    pub fn operations(&self) -> f64 {
        let ([queries, keys], Attention { batch, heads, qk_dim, v_dim, window, .. }) = (self.lengths, self.descriptor);
        let [before, after] = [window.before, window.after].map(|reach| reach.unwrap_or(usize::MAX) as f64);
        let seen = |query: usize| {
            let own = (query + keys) as f64 - queries as f64;
            ((own + after + 1.0).min(keys as f64) - (own - before).max(0.0)).max(0.0)
        };
        let diagonal = if self.is_causal() { queries.min(keys) as f64 / 2.0 } else { 0.0 };
        ((0..queries).map(seen).sum::<f64>() - diagonal) * (2 * batch * heads * (qk_dim + v_dim)) as f64
    }

    pub fn label(&self) -> String {
        let ([queries, keys], Attention { batch, heads, kv_heads, qk_dim, v_dim, .. }) =
            (self.lengths, self.descriptor);
        let pair = |first, second| if first == second { format!("{first}") } else { format!("{first}/{second}") };
        let preset = self.preset.map_or(String::new(), |name| format!("{name}: "));
        let (heads, dim, length) = (pair(heads, kv_heads), pair(qk_dim, v_dim), pair(queries, keys));
        format!("{preset}B={batch} H={heads} D={dim} L={length}{}", if self.is_causal() { " causal" } else { "" })
    }
}

fn head_dims(text: &str) -> Result<[usize; 2], ParseIntError> {
    let (key, value) = text.split_once('/').unwrap_or((text, text));
    Ok([key.parse()?, value.parse()?])
}

fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0))
        .try_map(|name| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or(name))
}

fn or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}

fn product<A: Copy, B: Copy, C: Copy>(first: &[A], second: &[B], third: &[C]) -> Vec<(A, B, C)> {
    let pairs = first.iter().flat_map(|&a| second.iter().map(move |&b| (a, b)));
    pairs.flat_map(|(a, b)| third.iter().map(move |&c| (a, b, c))).collect()
}
