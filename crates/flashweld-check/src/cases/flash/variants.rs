//! The sets of options that the table compiles. All other sizes and values are free to vary within one.

use flashweld::{
    Algorithm, Attention,
    Dtype::{self, *},
    Keys, Mask, MaskKind, Queries,
    Switch::{self, *},
};

use self::Feature::*;
use crate::data::Random;

/// An option that may need a kernel of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::cases) enum Feature {
    Causal,
    WindowBefore,
    WindowAfter,
    SoftCap,
    Alibi,
    Sinks,
    Boolean,
    Bias,
    PackedQueries,
    PackedKeys,
    Padded,
    /// In pages of this many tokens.
    Paged(usize),
    /// A negative scale, or 0.
    NonPositiveScale,
    /// Some calls have strides that no wide load takes. Tensors of odd dimensions or of f32 have them anyway.
    OddStrides,
    LogSumExp,
    Dropout,
    /// The backward pass writes the gradient of the bias.
    BiasGradient,
    /// The same for the sinks.
    SinkGradient,
    /// The backward pass is one kernel, which sums in a fixed order or in any.
    OnePass,
    Unordered,
    Naive,
    Tiled,
}

/// A type, the dimensions of a key and of a value, subtiling and pipelining, and the other options.
#[derive(Debug, Clone, Copy)]
pub(in crate::cases) struct Variant<'a>(pub Dtype, pub [usize; 2], pub [Switch; 2], pub &'a [Feature]);

pub(in crate::cases) const PLAIN: Variant = Variant(BF16, [128, 128], [Auto, Auto], &[]);
pub(in crate::cases) const PLAIN_CAUSAL: Variant = Variant(BF16, [128, 128], [On, On], &[Causal]);
pub(in crate::cases) const PLAIN_F16: Variant = Variant(F16, [64, 64], [On, On], &[]);
pub(in crate::cases) const CAUSAL: Variant = Variant(F16, [64, 64], [Auto, Auto], &[Causal, LogSumExp]);
pub(in crate::cases) const NARROW: Variant = Variant(BF16, [8, 8], [Off, Off], &[]);
pub(in crate::cases) const SINGLE_80: Variant = Variant(F32, [80, 80], [Off, On], &[]);
pub(in crate::cases) const PADDED: Variant = Variant(F16, [128, 128], [Off, On], &[Padded, Causal]);
pub(super) const PACKED: Variant = Variant(BF16, [64, 64], [On, On], &[PackedQueries, PackedKeys, Causal, LogSumExp]);
pub(super) const PAGED: Variant = Variant(BF16, [128, 128], [Off, On], &[PackedQueries, Paged(64), Causal, LogSumExp]);
/// With many tiles it takes two subtiles, as a model's prompt does.
pub(super) const PROMPT: Variant = Variant(PAGED.0, PAGED.1, [Auto, On], PAGED.3);

pub(super) const TABLE: [Variant; 37] = [
    PLAIN,
    PLAIN_CAUSAL,
    PLAIN_F16,
    CAUSAL,
    NARROW,
    SINGLE_80,
    PADDED,
    PACKED,
    PAGED,
    Variant(BF16, [256, 256], [On, On], &[Causal, LogSumExp]),
    Variant(BF16, [128, 128], [On, Off], &[]),
    Variant(F16, [256, 256], [Off, Off], &[Causal, WindowBefore, SoftCap, Paged(16)]),
    Variant(BF16, [192, 128], [On, On], &[Causal, PackedQueries, PackedKeys]),
    Variant(BF16, [512, 512], [Off, On], &[LogSumExp]),
    Variant(F16, [512, 512], [On, Off], &[Causal, Padded, Sinks]),
    Variant(F16, [320, 320], [On, On], &[WindowBefore, WindowAfter, Boolean]),
    Variant(BF16, [64, 64], [Off, On], &[Causal, WindowBefore, Sinks, OddStrides, LogSumExp]),
    Variant(BF16, [128, 128], [On, On], &[Bias, LogSumExp]),
    Variant(F16, [128, 128], [On, Off], &[Boolean, Causal, NonPositiveScale, LogSumExp]),
    Variant(F16, [72, 72], [Off, On], &[Bias, Alibi, PackedQueries, PackedKeys]),
    Variant(BF16, [80, 80], [On, Off], &[Alibi, Causal, Padded, OddStrides]),
    Variant(BF16, [96, 96], [On, On], &[SoftCap, WindowAfter, Boolean, Sinks, PackedKeys]),
    Variant(F16, [20, 20], [On, On], &[Alibi, WindowBefore, Paged(1), Boolean, LogSumExp]),
    Variant(F16, [64, 256], [Off, On], &[SoftCap, Bias, Sinks, NonPositiveScale, Padded, PackedQueries, LogSumExp]),
    Variant(BF16, [40, 104], [Off, Off], &[SoftCap, Alibi, Sinks, Bias, WindowBefore, WindowAfter, Paged(48)]),
    Variant(F16, [128, 128], [On, On], &[Paged(256), WindowBefore, Causal, Sinks]),
    Variant(F32, [64, 64], [On, On], &[Causal, WindowBefore, Sinks, Bias, PackedQueries, PackedKeys, LogSumExp]),
    Variant(F32, [128, 128], [On, Off], &[SoftCap, Alibi, WindowAfter, Paged(48), LogSumExp]),
    Variant(F32, [20, 37], [Off, Off], &[Boolean, Padded, Causal, NonPositiveScale]),
    Variant(F32, [512, 512], [Off, Off], &[Causal]),
    Variant(BF16, [128, 128], [Off, Off], &[Naive, Causal, Boolean, Padded, OddStrides]),
    Variant(F16, [72, 20], [Off, Off], &[Naive, SoftCap, Alibi, WindowBefore, Paged(16), LogSumExp]),
    Variant(F32, [8, 320], [Off, Off], &[Naive, Bias, Sinks, WindowAfter, PackedQueries, PackedKeys, LogSumExp]),
    Variant(BF16, [128, 128], [Off, Off], &[Tiled, Causal, Bias, Sinks, Paged(1), LogSumExp]),
    Variant(
        F16,
        [512, 512],
        [Off, Off],
        &[Tiled, WindowBefore, OddStrides, NonPositiveScale, PackedQueries, PackedKeys],
    ),
    Variant(F32, [96, 20], [Off, Off], &[Tiled, SoftCap, Alibi, WindowAfter, Boolean, Padded, LogSumExp]),
    Variant(BF16, [192, 192], [Off, On], &[WindowBefore, WindowAfter, PackedQueries, NonPositiveScale]),
];

impl Variant<'_> {
    /// A descriptor with these options, whose sizes and values are placeholders.
    pub fn descriptor(self) -> Attention {
        let Self(dtype, [qk_dim, v_dim], [subtiling, pipelining], features) = self;
        let mut call = Attention { v_dim, subtiling, pipelining, ..Attention::new(dtype, 1, [1, 1], 1, qk_dim) };
        let mask = |kind| Some(Mask { kind, covers: [1, 1], strides: [0; 4] });
        for &feature in features {
            match feature {
                Causal => call.window.after = Some(0),
                WindowBefore => call.window.before = Some(100),
                WindowAfter => call.window.after = Some(30),
                SoftCap => call.soft_cap = Some(5.0),
                Alibi => call.alibi = true,
                Sinks => call.sinks = true,
                Boolean => call.mask = mask(MaskKind::Boolean),
                Bias => call.mask = mask(MaskKind::Bias),
                PackedQueries => call.queries = Queries::Packed(1),
                PackedKeys => call.keys = Keys::Packed(1),
                Padded => call.keys = Keys::Padded(128),
                Paged(page_tokens) => call.keys = Keys::Paged { pages: 1, page_tokens, table_width: 1 },
                NonPositiveScale => call.scale = Some(-call.score_scale()),
                OddStrides | BiasGradient | SinkGradient | OnePass | Unordered => {}
                Dropout => call.dropout = Some(0.25),
                LogSumExp => call.log_sum_exp = true,
                Naive => call.algorithm = Algorithm::Naive,
                Tiled => call.algorithm = Algorithm::Tiled,
            }
        }
        call
    }

    pub fn has_odd_strides(self) -> bool {
        let Self(dtype, dims, _, features) = self;
        features.contains(&OddStrides) || dtype == F32 || dims.iter().any(|dim| !dim.is_multiple_of(8))
    }

    pub fn label(self) -> String {
        let Self(dtype, [qk_dim, v_dim], [subtiling, pipelining], features) = self;
        let features: String = features.iter().map(|feature| format!(" {feature:?}")).collect();
        format!("{dtype:?} dim={qk_dim}/{v_dim}{features} subtiling={subtiling:?} pipelining={pipelining:?}")
            .to_lowercase()
    }
}

/// Draws any variant, which borrows `features`.
pub(in crate::cases) fn draw<'a>(features: &'a mut Vec<Feature>, random: &mut Random) -> Variant<'a> {
    // Each has its choices, and the odds against them.
    let axes: [(&[Feature], usize); 12] = [
        (&[Causal, Causal, WindowAfter], 2),
        (&[WindowBefore], 2),
        (&[SoftCap], 3),
        (&[Alibi], 3),
        (&[Sinks], 3),
        (&[Boolean, Bias], 3),
        (&[PackedQueries], 2),
        (&[PackedKeys, Padded, Paged(random.pick(&[1, 7, 8, 16, 48, 64, 128, 256]))], 2),
        (&[NonPositiveScale], 5),
        (&[OddStrides], 3),
        (&[LogSumExp], 1),
        (&[Naive, Tiled], 8),
    ];
    features.extend(axes.iter().filter_map(|(choices, odds)| choices.get(random.within(0..choices.len() + odds))));
    let mut dim = || [random.within(1..513), 8 * random.within(1..33), 32 << random.within(0..3)][random.within(0..3)];
    let dims = [dim(), dim()];
    let dims = random.pick(&[dims, [dims[0]; 2]]);
    Variant(random.pick(&[F32, F16, BF16]), dims, [(); 2].map(|()| random.pick(&[Auto, On, Off])), features)
}
