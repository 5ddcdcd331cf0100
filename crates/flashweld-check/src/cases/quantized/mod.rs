//! The cases of [`flashweld::QuantizedAttention`] and of the ops around it.

mod backward;
mod convert;
mod variants;
mod verify;

use flashweld::{Device, Dtype, Keys, Queries, Strategy};
use variants::{ALL_THREE, DEFAULT_4, DEFAULT_8, NARROW_4, NARROW_8, Quantized, label};
use verify::{Planned, Source};

use super::flash::{
    self, MANY_TILES, draw_scenarios, in_call,
    variants::{Feature, Variant},
};
use crate::{
    Case,
    case::seed_of,
    data::{Content, Random, Scenario},
    with_dtype,
};

/// The most queries and keys of the calls that every variant makes. The last is for splits along the keys.
const LENGTHS: [[usize; 2]; 7] = [[1, 1], [63, 65], [129, 129], [128, 256], [300, 400], [70, 3], [3, 1500]];
const MOST_PRODUCTS: usize = 10_000_000;

pub(super) fn cases() -> Vec<Case> {
    let variants = variants::TABLE.into_iter().map(|variant| {
        let random = &mut Random::new(seed_of(&name("", variant)));
        let mut calls = draw_calls(variant.0, &LENGTHS, random);
        let grouped = |heads, lengths: &[_]| Scenario::new(variant.0.descriptor(), heads, lengths);
        calls.push((grouped([3, 1], &[[140, 270]]), Source::Codes));
        calls.push((grouped([4, 2], &[[9, 140], [5, 70]]), Source::Codes));
        calls.push((grouped([2, 1], &[[40, 300]]), Source::FarKeys));
        case("", variant, calls)
    });
    let one = |what, variant: Quantized, heads, lengths: &[_], source| {
        case(what, variant, vec![(Scenario::new(variant.0.descriptor(), heads, lengths), source)])
    };
    // The least cosines to exact attention that the default strategies promise.
    let qualities = [(DEFAULT_8, NARROW_8, 0.999), (DEFAULT_4, NARROW_4, 0.97)].map(|(wide, narrow, least_cosine)| {
        let normal = |key_mean| Source::Normal { key_mean, least_cosine };
        [
            one("a key mean of 100, ", wide, [2, 1], &[[64, 1000]], normal(100.0)),
            one("131,072 keys, ", narrow, [2, 1], &[[2, 131_072]], normal(0.0)),
            one("many tiles, ", narrow, [12, 6], &[[9, 140]; MANY_TILES / 12], Source::Drifting),
            one("long, ", wide, [1, 1], &[[1100, 1100]], Source::Drifting),
        ]
    });
    let sums = [NARROW_8, ALL_THREE]
        .map(|variant| one("a sum past the range of f16, ", variant, [1, 1], &[[130, 4096]], Source::Hundreds));
    convert::cases()
        .chain(variants)
        .chain(qualities.into_iter().flatten())
        .chain(sums)
        .chain(backward::cases())
        .collect()
}

/// Any variant of flash, with any strategies.
pub(super) fn random_case(random: &mut Random) -> Case {
    let mut features = Vec::new();
    let Variant(dtype, dims, switches, _) = flash::variants::draw(&mut features, random);
    features
        .retain(|feature| !matches!(feature, Feature::Naive | Feature::Tiled | Feature::Padded | Feature::Paged(_)));
    let variant = Variant(dtype, dims.map(|dim| dim.next_multiple_of(16)), switches, &features);
    let descriptor = variant.descriptor();
    let is_packed = matches!(descriptor.queries, Queries::Packed(_)) || matches!(descriptor.keys, Keys::Packed(_));
    let [queries, keys, values] = [(); 3].map(|()| variants::draw(is_packed, random));
    let keys = Strategy { rotated: queries.rotated, ..keys };
    let strategies =
        [(queries, 7), (keys, 7), (values, 2)].map(|(each, odds)| (random.within(0..8) < odds).then_some(each));
    let lengths = [[70, 70], [300, 300]].map(|limits| limits.map(|limit| random.within(1..limit)));
    case("random ", (variant, strategies), draw_calls(variant, &lengths, random))
}

/// Both conversions, with any strategy.
pub(super) fn random_conversion(random: &mut Random) -> Case {
    let (dtype, dim) = (random.pick(&[Dtype::F32, Dtype::F16, Dtype::BF16]), 16 * random.within(1..9));
    convert::case("random ", dtype, dim, variants::draw(false, random))
}

fn draw_calls(variant: Variant, lengths: &[[usize; 2]], random: &mut Random) -> Vec<(Scenario, Source)> {
    let call = |scenario: Scenario| match scenario.content {
        Content::Ramp | Content::Junk => (scenario, Source::Content),
        // Sequences may share a scale or a mean, so a NaN in one is in all.
        Content::Random | Content::NanNeighbours => {
            (Scenario { content: Content::Random, ..scenario }, Source::Drifting)
        }
    };
    draw_scenarios(variant, lengths, MOST_PRODUCTS, random).into_iter().map(call).collect()
}

fn name(what: &str, (variant, strategies): Quantized) -> String {
    format!("quantized: {what}{}; {}", variant.label(), strategies.map(label).join(" / "))
}

/// Runs the calls in turn with one workspace.
fn case(what: &str, variant: Quantized, calls: Vec<(Scenario, Source)>) -> Case {
    let strategies = variant.1;
    let plan = move |device: &Device| {
        let plan = |(scenario, source): &(Scenario, Source)| Ok((Planned::new(device, scenario, strategies)?, *source));
        calls.iter().map(plan).collect::<flashweld::Result<Vec<_>>>()
    };
    Case::new(name(what, variant), plan, |rig, calls| {
        let mut workspace = rig.workspace(calls.iter().map(|call| call.0.workspace_bytes()).fold(0, usize::max))?;
        for (index, (planned, source)) in calls.iter().enumerate() {
            use verify::check;
            with_dtype!(planned.scenario.descriptor.dtype, check(rig, planned, *source, &mut workspace)).map_err(
                |failure| {
                    let kernels = planned.attend.explain().replace('\n', "; ");
                    in_call(failure, index, &planned.scenario, &format!("{source:?}; {kernels}"))
                },
            )?;
        }
        Ok(())
    })
}
