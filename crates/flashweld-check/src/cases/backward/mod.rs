//! The cases of [`AttentionBackward`]. Each call runs and checks the forward pass first, and differentiates its results.

mod dropout;
mod huge;
mod known;
pub(super) mod variants;
mod verify;

use flashweld::{Attention, AttentionBackward, Device, GradientStrides, Plan, Switch, Workspace};
use variants::{CAUSAL, DROPOUT, ONE_PASS, PACKED, PADDED, PLAIN, PLAIN_CAUSAL, PLAIN_F16, WIDE};
use verify::{Pass, Upstream};

use super::flash::{
    self, MANY_TILES, draw_scenarios, in_call,
    variants::{Feature, Variant},
    verify::Expected,
};
use crate::{
    Case, Failure, Float, Rig,
    case::seed_of,
    data::{Content, HostAttention, Layout, Random, Scenario},
    with_dtype,
};

/// The most queries and keys of the calls that every variant makes.
const LENGTHS: [[usize; 2]; 9] =
    [[1, 1], [17, 15], [31, 33], [63, 65], [129, 129], [128, 256], [257, 190], [2, 600], [300, 3]];
const MOST_PRODUCTS: usize = 10_000_000;

/// A forward call with its backward pass.
#[derive(Clone)]
pub(super) struct Call {
    pub scenario: Scenario,
    pub backward: AttentionBackward,
}

pub(super) struct Planned {
    pub scenario: Scenario,
    forward: Plan<Attention>,
    backward: Plan<AttentionBackward>,
}

pub(super) fn cases() -> Vec<Case> {
    let variants = variants::TABLE.into_iter().map(|variant| {
        let name = format!("backward: {}", variant.label());
        let random = &mut Random::new(seed_of(&name));
        let mut scenarios = draw_scenarios(variant, &LENGTHS, MOST_PRODUCTS, random);
        // Wide heads draw no groups where there are several tiles.
        scenarios.push(Scenario::new(variant.descriptor(), [4, 2], &[[130, 70]]));
        drawn(name, variant, scenarios, random)
    });
    variants
        .chain([PLAIN, CAUSAL, PACKED].map(many_tiles))
        .chain([PLAIN_CAUSAL, PADDED, DROPOUT].map(large_groups))
        .chain([PLAIN_CAUSAL, PLAIN_F16, WIDE].map(long))
        .chain(ONE_PASS.map(one_pass))
        .chain([linear_workspace(PLAIN_CAUSAL), dropout::case(), huge::case()])
        .chain(known::cases())
        .collect()
}

/// Any variant that has a backward pass, with any lengths and layouts.
pub(super) fn random_case(random: &mut Random) -> Case {
    use Feature::*;
    let mut features = Vec::new();
    let Variant(dtype, dims, switches, _) = flash::variants::draw(&mut features, random);
    features.retain(|feature| !matches!(feature, Naive | Tiled | Paged(_)));
    for (extra, needs) in [(Dropout, None), (OnePass, None), (BiasGradient, Some(Bias)), (SinkGradient, Some(Sinks))] {
        if needs.is_none_or(|needed| features.contains(&needed)) && random.pick(&[false, true]) {
            features.push(extra);
        }
    }
    let variant = Variant(dtype, dims, switches, &features);
    let lengths = [[70, 70], [300, 300]].map(|limits| limits.map(|limit| random.within(1..limit)));
    let scenarios = draw_scenarios(variant, &lengths, MOST_PRODUCTS, random);
    drawn(format!("backward: random {}", variant.label()), variant, scenarios, random)
}

/// Tiles of unequal work, some with none, and more of them than a GPU runs at once.
fn many_tiles(variant: Variant) -> Case {
    let (name, heads) = (format!("backward: many tiles, {}", variant.label()), 12);
    let random = &mut Random::new(seed_of(&name));
    let lengths: Vec<_> = (0..MANY_TILES / heads).map(|_| [random.within(0..20), random.within(0..40)]).collect();
    let scenarios = vec![
        Scenario::new(variant.descriptor(), [heads, heads], &lengths),
        Scenario::new(variant.descriptor(), [48, 48], &[[9, 390]]),
    ];
    drawn(name, variant, scenarios, random)
}

/// Groups that divide no tile, or are larger than one.
fn large_groups(variant: Variant) -> Case {
    let scenarios = [([6, 2], 130), ([7, 1], 65), ([142, 2], 3)]
        .map(|(heads, queries)| Scenario::new(variant.descriptor(), heads, &[[queries, 140], [1, 65]]));
    drawn(format!("backward: large groups, {}", variant.label()), variant, scenarios.into(), &mut Random::new(0))
}

/// Enough blocks on each axis to go round any pipeline several times, and many tiles that add to one gradient.
fn long(variant: Variant) -> Case {
    let scenarios =
        [[1025, 1025], [2100, 70], [70, 2100]].map(|lengths| Scenario::new(variant.descriptor(), [1, 1], &[lengths]));
    drawn(format!("backward: long, {}", variant.label()), variant, scenarios.into(), &mut Random::new(0))
}

/// Chains of tiles that add to one block, in groups of heads, and more of them than a GPU runs at once.
fn one_pass(variant: Variant) -> Case {
    let calls: [(_, &[[usize; 2]]); 6] = [
        ([1, 1], &[[1, 1]]),
        ([6, 2], &[[130, 300]; 2]),
        ([2, 2], &[[450, 129]]),
        ([1, 1], &[[1025, 1025]]),
        ([1, 1], &[[70, 2100]]),
        ([48, 48], &[[9, 390]]),
    ];
    let scenarios = calls.map(|(heads, lengths)| Scenario::new(variant.descriptor(), heads, lengths));
    drawn(format!("backward: chains, {}", variant.label()), variant, scenarios.into(), &mut Random::new(0))
}

/// Four times the tokens take at most four times the workspace, which stays within that of two f32 copies of the queries.
fn linear_workspace(variant: Variant) -> Case {
    let [shorter, longer] =
        [32_768, 131_072].map(|tokens| Call::new(Scenario::new(variant.descriptor(), [8, 2], &[[tokens; 2]])).backward);
    let bytes = move |device: &Device| {
        let bytes = |descriptor| Plan::attention_backward(device, descriptor).map(|plan| plan.workspace_bytes());
        Ok([bytes(shorter)?, bytes(longer)?])
    };
    let Attention { heads, qk_dim, .. } = longer.forward;
    let limit = 2 * size_of::<f32>() * longer.forward.total_queries() * heads * qk_dim;
    Case::new("backward: the workspace of 131,072 tokens", bytes, move |rig, &[from, to]| {
        rig.expect_at_most("the workspace", to as f64, limit.min(4 * from + (1 << 20)) as f64)
    })
}

/// Gives the gradients of each call a layout, and runs them all.
fn drawn(name: String, variant: Variant, scenarios: Vec<Scenario>, random: &mut Random) -> Case {
    let call = |scenario| {
        let mut call = Call::new(scenario);
        call.backward.bias = variant.3.contains(&Feature::BiasGradient);
        call.backward.sinks = variant.3.contains(&Feature::SinkGradient);
        call.backward.unordered = variant.3.contains(&Feature::Unordered);
        if variant.3.contains(&Feature::OnePass) {
            call.backward.one_pass = Switch::On;
        }
        call.backward.strides = (random.within(0..3) > 0).then(|| draw_strides(&call.scenario, variant, random));
        call
    };
    case(name, scenarios.into_iter().map(call).collect(), |rig, planned, workspace| {
        with_dtype!(planned.scenario.descriptor.dtype, check_random(rig, planned, workspace))
    })
}

fn draw_strides(scenario: &Scenario, variant: Variant, random: &mut Random) -> GradientStrides {
    use Layout::*;
    let odd = if variant.has_odd_strides() { Unaligned } else { HeadMajor };
    let layouts = [(); 5].map(|()| random.pick(&[TokenMajor, HeadMajor, BatchInside, Sliced, Spaced, odd]));
    let [queries, keys, values, output, _] = scenario.clone().laid_out(layouts, random).descriptor.tensor_strides();
    GradientStrides { queries, keys, values, output }
}

impl Call {
    pub fn new(mut scenario: Scenario) -> Self {
        scenario.descriptor.log_sum_exp = true;
        Self { backward: AttentionBackward::new(scenario.descriptor), scenario }
    }

    pub fn plan(&self, device: &Device) -> flashweld::Result<Planned> {
        let forward = Plan::attention(device, self.scenario.descriptor)?;
        let backward = Plan::attention_backward(device, self.backward)?;
        Ok(Planned { scenario: self.scenario.clone(), forward, backward })
    }
}

/// Runs the calls in turn with one workspace.
fn case(
    name: String,
    calls: Vec<Call>,
    check: impl Fn(&mut Rig, &Planned, &mut Workspace) -> Result<(), Failure> + Clone + Send + Sync + 'static,
) -> Case {
    let plan = move |device: &Device| calls.iter().map(|call| call.plan(device)).collect::<flashweld::Result<Vec<_>>>();
    Case::new(name, plan, move |rig, calls| {
        let mut workspace = rig.workspace(calls.iter().map(Planned::workspace_bytes).fold(0, usize::max))?;
        for (index, call) in calls.iter().enumerate() {
            check(rig, call, &mut workspace).map_err(|failure| {
                let strides = call.backward.descriptor().gradient_strides().map(|of| [of.batch, of.token, of.head]);
                in_call(failure, index, &call.scenario, &format!("gradients={strides:?}; {}", call.backward.explain()))
            })?;
        }
        Ok(())
    })
}

fn check_random<T: Float>(rig: &mut Rig, planned: &Planned, workspace: &mut Workspace) -> Result<(), Failure> {
    let call = HostAttention::<T>::random(&planned.scenario, &mut rig.random);
    let pass = planned.forward(rig, &call, workspace, |random, _| random.bell())?;
    pass.verify(rig, &planned.backward, workspace).map(drop)
}

impl Planned {
    pub fn workspace_bytes(&self) -> usize {
        self.forward.workspace_bytes().max(self.backward.workspace_bytes())
    }

    /// Runs and checks the forward pass, and makes the gradient of its output.
    pub fn forward<'a, T: Float>(
        &'a self,
        rig: &mut Rig,
        call: &'a HostAttention<T>,
        workspace: &mut Workspace,
        gradient: impl Upstream,
    ) -> Result<Pass<'a, T>, Failure> {
        let (expected, mut uploaded) = (Expected::new(call, &self.scenario), call.clone());
        if self.scenario.content == Content::Junk {
            uploaded.corrupt(&mut rig.random);
        }
        let results = flash::verify::verify(rig, &self.forward, &uploaded, &expected, workspace, 0)?;
        let operands = uploaded.upload(rig)?;
        Pass::new(rig, (call, operands), &self.scenario, *self.backward.descriptor(), results, gradient)
    }
}
