//! The strategies and the sets of options that the table compiles.

use flashweld::{
    Dtype::{self, *},
    Granularity::{self, *},
    Precision::{self, *},
    Strategy,
    Switch::*,
};

use crate::{
    cases::{
        flags,
        flash::variants::{CAUSAL, Feature::*, PLAIN, PLAIN_F16, Variant},
    },
    data::Random,
};

/// Those of the queries, keys and values.
pub(in crate::cases) type Strategies = [Option<Strategy>; 3];
/// A variant of attention with its strategies.
pub(super) type Quantized<'a> = (Variant<'a>, Strategies);

const WHOLE: Option<usize> = Some(Strategy::WHOLE_SEQUENCE);
const INT8: Option<Strategy> = Some(Strategy::INT8);
const INT4: Option<Strategy> = Some(Strategy::INT4);

const fn symmetric(precision: Precision, granularity: Granularity, centring: Option<usize>) -> Strategy {
    Strategy { precision, granularity, symmetric: true, centring, rotated: false }
}

const fn asymmetric(precision: Precision, granularity: Granularity, centring: Option<usize>) -> Strategy {
    Strategy { symmetric: false, ..symmetric(precision, granularity, centring) }
}

const fn rotated(strategy: Strategy) -> Strategy {
    Strategy { rotated: true, ..strategy }
}

/// A type, a dimension and a strategy. Any two choices of a strategy meet, and most are those of a row of [`TABLE`].
pub(super) const CONVERSIONS: [(Dtype, usize, Strategy); 11] = [
    (BF16, 128, Strategy::INT8),
    (BF16, 128, Strategy::INT4),
    (BF16, 256, symmetric(Int8, Block(64), Some(128))),
    (F16, 80, rotated(asymmetric(Int8, Row, None))),
    (F16, 80, rotated(asymmetric(Int4, Block(48), Some(256)))),
    (F16, 128, symmetric(Int4, Tensor, Some(128))),
    (F16, 128, symmetric(Int8, Tensor, None)),
    (F32, 64, asymmetric(Int8, Row, Some(128))),
    (F32, 16, symmetric(Int4, Block(200), None)),
    (F32, 48, asymmetric(Int4, Row, None)),
    (BF16, 512, rotated(asymmetric(Int8, Tensor, WHOLE))),
];

pub(super) const DEFAULT_8: Quantized = (PLAIN, pair(Strategy::INT8_PAIR[0], Strategy::INT8_PAIR[1]));
pub(super) const DEFAULT_4: Quantized = (Variant(BF16, [128, 128], [On, On], &[Causal, LogSumExp]), [INT4, INT4, None]);
pub(super) const NARROW_8: Quantized = (PLAIN_F16, DEFAULT_8.1);
pub(super) const NARROW_4: Quantized = (CAUSAL, [INT4, INT4, None]);
pub(super) const ALL_THREE: Quantized = (PLAIN_F16, [INT8; 3]);

const fn pair(queries: Strategy, keys: Strategy) -> Strategies {
    [Some(queries), Some(keys), None]
}

pub(super) const TABLE: [Quantized; 13] = [
    DEFAULT_8,
    (Variant(F16, [64, 64], [On, On], &[Causal, Boolean, Sinks, LogSumExp]), DEFAULT_8.1),
    DEFAULT_4,
    NARROW_8,
    NARROW_4,
    ALL_THREE,
    (PLAIN, [None, INT8, INT4]),
    (Variant(BF16, [256, 256], [Off, On], &[Causal]), pair(CONVERSIONS[2].2, CONVERSIONS[2].2)),
    (Variant(F16, [80, 80], [Off, On], &[Boolean, SoftCap, LogSumExp]), pair(CONVERSIONS[3].2, CONVERSIONS[4].2)),
    (
        Variant(F16, [128, 128], [Off, Off], &[Bias, Sinks, Alibi, WindowBefore, Dropout]),
        pair(CONVERSIONS[5].2, CONVERSIONS[6].2),
    ),
    (
        Variant(F32, [64, 40], [On, On], &[SoftCap, WindowAfter, Sinks, LogSumExp]),
        pair(CONVERSIONS[7].2, CONVERSIONS[7].2),
    ),
    (
        Variant(BF16, [128, 128], [On, Off], &[PackedQueries, PackedKeys, Causal, LogSumExp]),
        pair(Strategy::INT8, asymmetric(Int8, Block(16), WHOLE)),
    ),
    (
        Variant(BF16, [192, 128], [On, On], &[NonPositiveScale, Sinks, LogSumExp]),
        [Some(asymmetric(Int4, Row, Some(128))), Some(asymmetric(Int8, Row, Some(128))), None],
    ),
];

pub(in crate::cases) fn label(strategy: Option<Strategy>) -> String {
    let Some(Strategy { precision, granularity, symmetric, centring, rotated }) = strategy else {
        return "float".into();
    };
    let centring = match centring {
        WHOLE => " centred".into(),
        _ => centring.map_or(String::new(), |each| format!(" centred({each})")),
    };
    let options = flags([(!symmetric, "asymmetric"), (rotated, "rotated")]);
    format!("{precision:?} {granularity:?}{options}{centring}").to_lowercase()
}

/// Any strategy. A packed tensor is centred as a whole.
pub(super) fn draw(is_packed: bool, random: &mut Random) -> Strategy {
    let block = Block(random.pick(&[1, 7, 16, 64, 128, 200, usize::MAX]));
    Strategy {
        precision: random.pick(&[Int8, Int4]),
        granularity: random.pick(&[Tensor, Row, block]),
        symmetric: random.pick(&[false, true]),
        centring: random.pick(&[None, WHOLE, Some(128), Some(256)][..if is_packed { 2 } else { 4 }]),
        rotated: random.pick(&[false, true]),
    }
}
