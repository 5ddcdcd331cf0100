//! The sets of options that the backward pass is compiled for. Many share their forward kernels with a `flash:` case.

use flashweld::{Dtype::*, Switch::*};

pub(in crate::cases) use crate::cases::flash::variants::{CAUSAL, NARROW, PADDED, PLAIN, PLAIN_CAUSAL, SINGLE_80};
use crate::cases::flash::variants::{Feature::*, Variant};

pub(super) const PLAIN_F16: Variant = Variant(F16, [64, 64], [On, Off], &[]);
pub(super) const WIDE: Variant = Variant(BF16, [256, 256], [On, On], &[Causal]);
pub(in crate::cases) const PACKED: Variant = Variant(BF16, [64, 64], [On, On], &[PackedQueries, PackedKeys, Causal]);
pub(super) const DROPOUT: Variant = Variant(BF16, [128, 128], [On, On], &[Dropout]);
pub(super) const ONE_PASS: [Variant; 4] = [
    Variant(BF16, [128, 128], [On, On], &[OnePass]),
    Variant(BF16, [128, 128], [On, On], &[OnePass, Causal]),
    Variant(F16, [64, 64], [On, On], &[OnePass, WindowBefore, WindowAfter]),
    Variant(F16, [64, 64], [On, On], &[OnePass, Unordered, Causal]),
];

pub(super) const TABLE: [Variant; 22] = [
    PLAIN,
    PLAIN_CAUSAL,
    PLAIN_F16,
    CAUSAL,
    WIDE,
    NARROW,
    SINGLE_80,
    PADDED,
    PACKED,
    DROPOUT,
    Variant(BF16, [512, 512], [Off, On], &[]),
    Variant(F16, [256, 256], [Off, Off], &[WindowBefore, SoftCap, Sinks]),
    Variant(BF16, [192, 128], [On, Off], &[Causal, PackedQueries, PackedKeys, Dropout]),
    Variant(F16, [320, 320], [On, On], &[WindowBefore, WindowAfter, Boolean]),
    Variant(BF16, [64, 64], [Off, On], &[Causal, WindowBefore, Sinks, SinkGradient, OddStrides]),
    Variant(BF16, [128, 128], [On, On], &[Bias, BiasGradient]),
    Variant(F16, [128, 128], [On, Off], &[Boolean, Causal, NonPositiveScale]),
    Variant(BF16, [80, 80], [Off, Off], &[Alibi, WindowAfter, Bias, PackedKeys, Dropout]),
    Variant(
        F16,
        [64, 256],
        [Off, On],
        &[SoftCap, Bias, BiasGradient, Sinks, SinkGradient, NonPositiveScale, Padded, PackedQueries],
    ),
    Variant(F16, [20, 37], [On, On], &[Alibi, SoftCap, WindowBefore, Boolean, Padded, Dropout]),
    Variant(
        F32,
        [64, 64],
        [On, On],
        &[Causal, WindowBefore, Sinks, SinkGradient, Bias, BiasGradient, PackedQueries, PackedKeys],
    ),
    Variant(F32, [512, 192], [Off, Off], &[Causal, SoftCap, Alibi, Dropout]),
];
