//! The cases of [`Attention`]. Each variant is compiled once, and runs many lengths and layouts.

pub(super) mod known;
pub(super) mod variants;
pub(super) mod verify;

use flashweld::{Attention, Device, Keys, Plan, Queries, Workspace};
use variants::{CAUSAL, PACKED, PADDED, PAGED, PLAIN, PLAIN_CAUSAL, PLAIN_F16, PROMPT, SINGLE_80, Variant};
use verify::{Expected, verify};

use crate::{
    Case, Failure, Float, Rig,
    case::seed_of,
    data::{Content, HostAttention, Layout, Random, Scenario},
    with_dtype,
};

/// The most queries and keys of the calls that every variant makes. The last two are for splits along the keys.
const LENGTHS: [[usize; 2]; 10] =
    [[1, 1], [63, 65], [65, 63], [129, 129], [128, 256], [70, 1], [261, 517], [400, 190], [1, 2500], [5, 1100]];
/// Enough to give each block of a persistent kernel on an H100 several tiles.
pub(super) const MANY_TILES: usize = 4 * 132;
const MOST_PRODUCTS: usize = 50_000_000;
const REPLAYS: usize = 2;

pub(super) fn cases() -> Vec<Case> {
    let variants = variants::TABLE.into_iter().map(|variant| {
        let name = format!("flash: {}", variant.label());
        let scenarios = draw_scenarios(variant, &LENGTHS, MOST_PRODUCTS, &mut Random::new(seed_of(&name)));
        case(name, scenarios, 0)
    });
    let tiles = [PLAIN, PLAIN_F16, CAUSAL, PACKED, PAGED, PROMPT].map(many_tiles);
    let splits = [PLAIN, CAUSAL, PADDED, PACKED, PAGED, SINGLE_80].map(few_queries);
    let groups = [PLAIN_CAUSAL, CAUSAL, PAGED].map(large_groups);
    variants
        .chain(tiles)
        .chain(splits)
        .chain(groups)
        .chain([PLAIN_CAUSAL, CAUSAL].map(long))
        .chain([PLAIN_CAUSAL, PAGED].map(linear_workspace))
        .chain(known::cases())
        .collect()
}

/// Any variant, with any lengths and layouts.
pub(super) fn random_case(random: &mut Random) -> Case {
    let mut features = Vec::new();
    let variant = variants::draw(&mut features, random);
    let lengths = [[70, 70], [300, 300], [8, 2000]].map(|limits| limits.map(|limit| random.within(1..limit)));
    case(format!("flash: random {}", variant.label()), draw_scenarios(variant, &lengths, MOST_PRODUCTS, random), 0)
}

/// A call for each pair of lengths, after one with junk if the variant reads any sizes on the device.
pub(super) fn draw_scenarios(
    variant: Variant,
    lengths: &[[usize; 2]],
    most_products: usize,
    random: &mut Random,
) -> Vec<Scenario> {
    let descriptor = variant.descriptor();
    let reads_sizes = !matches!((descriptor.queries, descriptor.keys), (Queries::Each(_), Keys::Each(_)));
    let mut draw =
        |&longest: &[usize; 2]| Scenario::draw(descriptor, longest, variant.has_odd_strides(), most_products, random);
    let junk = reads_sizes.then(|| Scenario { content: Content::Junk, ..draw(&[40, 150]) });
    junk.into_iter().chain(lengths.iter().map(draw)).collect()
}

/// Tiles of unequal work, some with none, so that a block's pipeline starts each in another state.
fn many_tiles(variant: Variant) -> Case {
    let (name, heads) = (format!("flash: many tiles, {}", variant.label()), 12);
    let random = &mut Random::new(seed_of(&name));
    let lengths: Vec<_> = (0..MANY_TILES / heads).map(|_| [random.within(0..24), random.within(0..270)]).collect();
    let scenarios = vec![
        Scenario::new(variant.descriptor(), [heads, heads], &lengths),
        Scenario::new(variant.descriptor(), [3 * heads, heads], &[[200, 140], [193, 20], [1, 40], [130, 133]]),
    ];
    case(name, scenarios, 1)
}

fn few_queries(variant: Variant) -> Case {
    let calls: [(_, &[[usize; 2]]); 4] = [
        ([1, 1], &[[1, 20_011]]),
        ([8, 2], &[[1, 4097], [1, 70], [1, 0]]),
        ([7, 1], &[[3, 3000]]),
        ([1, 1], &[[140, 2100]]),
    ];
    let contents = [Content::Random, Content::Ramp].into_iter().cycle();
    let scenarios = calls
        .into_iter()
        .zip(contents)
        .map(|((heads, lengths), content)| Scenario { content, ..Scenario::new(variant.descriptor(), heads, lengths) });
    case(format!("flash: few queries, {}", variant.label()), scenarios.collect(), REPLAYS)
}

/// Groups that divide no tile, or are larger than one.
fn large_groups(variant: Variant) -> Case {
    let random = &mut Random::new(0);
    let scenarios =
        [([6, 2], 130), ([14, 2], 65), ([142, 2], 5), ([160, 1], 3)].into_iter().flat_map(|(heads, queries)| {
            let scenario = Scenario::new(variant.descriptor(), heads, &[[queries, 140], [1, 65]]);
            [scenario.clone(), scenario.laid_out([Layout::HeadMajor; 5], random)]
        });
    case(format!("flash: large groups, {}", variant.label()), scenarios.collect(), 0)
}

/// Enough blocks of keys to go round any pipeline several times, with a maximum that keeps rising.
fn long(variant: Variant) -> Case {
    let scenario = Scenario { content: Content::Ramp, ..Scenario::new(variant.descriptor(), [1, 1], &[[2049, 2049]]) };
    case(format!("flash: long, {}", variant.label()), vec![scenario], 1)
}

/// Four times the tokens take at most four times the workspace, which stays near the size of the output.
fn linear_workspace(variant: Variant) -> Case {
    let scenario = |tokens| Scenario::new(variant.descriptor(), [8, 2], &[[tokens; 2]]);
    let [shorter, longer] = [32_768, 131_072].map(|tokens| scenario(tokens).descriptor);
    let bytes = move |device: &Device| {
        Ok([Plan::attention(device, shorter)?.workspace_bytes(), Plan::attention(device, longer)?.workspace_bytes()])
    };
    Case::new(format!("flash: the workspace of 131,072 tokens, {}", variant.label()), bytes, move |_, &[from, to]| {
        let output = longer.total_queries() * longer.heads * longer.v_dim * longer.dtype.bytes();
        if to > output.max(4 * from) || to > 4 * output {
            return Err(Failure::Mismatch(format!("it grows from {from} bytes to {to}, and the output has {output}")));
        }
        Ok(())
    })
}

/// Runs the calls in turn with one workspace.
fn case(name: String, scenarios: Vec<Scenario>, replays: usize) -> Case {
    let plan = move |device: &Device| {
        let plan = |scenario: &Scenario| Ok((scenario.clone(), Plan::attention(device, scenario.descriptor)?));
        scenarios.iter().map(plan).collect::<flashweld::Result<Vec<_>>>()
    };
    Case::new(name, plan, move |rig, calls| {
        let mut workspace = rig.workspace(calls.iter().map(|(_, plan)| plan.workspace_bytes()).fold(0, usize::max))?;
        for (index, (scenario, plan)) in calls.iter().enumerate() {
            with_dtype!(scenario.descriptor.dtype, check(rig, scenario, plan, &mut workspace, replays))
                .map_err(|failure| in_call(failure, index, scenario, &plan.explain()))?;
        }
        Ok(())
    })
}

/// Adds to a wrong result which call of its case it came from.
pub(super) fn in_call(failure: Failure, index: usize, scenario: &Scenario, kernels: &str) -> Failure {
    failure.within(|fault| format!("call {index}: {fault}; {scenario}; {kernels}"))
}

fn check<T: Float>(
    rig: &mut Rig,
    scenario: &Scenario,
    plan: &Plan<Attention>,
    workspace: &mut Workspace,
    replays: usize,
) -> Result<(), Failure> {
    let mut call = HostAttention::<T>::random(scenario, &mut rig.random);
    let expected = Expected::new(&call, scenario);
    if scenario.content == Content::Junk {
        call.corrupt(&mut rig.random);
    }
    verify(rig, plan, &call, &expected, workspace, replays).map(drop)
}
