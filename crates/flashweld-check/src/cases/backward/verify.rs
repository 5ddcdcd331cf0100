//! Runs one backward pass, and compares it with the reference.

use std::ops::Range;

use flashweld::{Attention, AttentionBackward, BackwardViews, Keys, Plan, Workspace};
use rayon::prelude::*;

use crate::{
    Approx, Failure, Float, Guarded, Rig,
    cases::{
        flash::verify::{GAP, Results, blank, locate, sampling_stride},
        same_bits,
    },
    data::{DeviceAttention, HostAttention, Random, Scenario},
    reference::{Backward, Saved},
};

pub(super) const NAMES: [&str; 4] = ["dQ", "dK", "dV", "dBias"];
const BIAS: usize = 3;
/// A log-sum-exp below this belongs to a row whose every key has the most negative finite bias. It has lost the count
/// of those keys, so such a row must have no gradient, as padding has none.
const SWALLOWED: f32 = -30_000.0;
const REPLAYS: usize = 2;

/// An element of the output's gradient, from its token, head and dimension.
pub(in crate::cases) trait Upstream: Fn(&mut Random, [usize; 3]) -> f32 {}
impl<F: Fn(&mut Random, [usize; 3]) -> f32> Upstream for F {}

/// Everything that a backward pass reads, and what it should write.
pub(in crate::cases) struct Pass<'a, T> {
    layout: Layout<'a, T>,
    pub operands: DeviceAttention<T>,
    pub output: Guarded<T>,
    pub log_sum_exp: Guarded<f32>,
    /// The gradient of the output.
    pub upstream: Vec<T>,
    /// The gradients of the queries, keys, values and bias.
    pub expected: [Vec<Approx>; 4],
    expected_sinks: Vec<Approx>,
}

/// Where the rows of the gradients are.
struct Layout<'a, T> {
    call: &'a HostAttention<T>,
    descriptor: AttentionBackward,
}

/// What a backward pass writes.
struct Gradients<T> {
    inputs: [Guarded<T>; 3],
    bias: Option<Guarded<T>>,
    sinks: Option<Guarded<f32>>,
}

impl<T: Float> Layout<'_, T> {
    /// The elements of one head of a sequence's token, in one of the gradients of [`NAMES`].
    fn row(&self, tensor: usize, at @ [sequence, token, head]: [usize; 3]) -> Range<usize> {
        if tensor != BIAS {
            return self.call.row_by(self.descriptor.gradient_strides()[tensor], tensor, at);
        }
        let [queries, keys] = self.covers();
        let start = ((sequence * self.call.descriptor.heads + head) * queries + token) * keys;
        start..start + keys
    }

    fn covers(&self) -> [usize; 2] {
        self.call.descriptor.mask.filter(|_| self.descriptor.bias).map_or([0; 2], |mask| mask.covers)
    }

    /// The sequence, token and head of each row that the pass must write.
    fn rows(&self, tensor: usize) -> impl Iterator<Item = [usize; 3]> {
        let Attention { batch, heads, kv_heads, keys, .. } = self.call.descriptor;
        (0..batch).flat_map(move |sequence| {
            let (tokens, heads) = match (tensor, keys) {
                (0, _) => (self.call.lengths(sequence)[0], heads),
                (BIAS, _) => (self.covers()[0], heads),
                (_, Keys::Padded(room)) => (room, kv_heads),
                _ => (self.call.lengths(sequence)[1], kv_heads),
            };
            (0..tokens * heads).map(move |index| [sequence, index / heads, index % heads])
        })
    }

    /// Zeros wherever a sequence that means something must be written.
    fn zeros(&self, scenario: &Scenario, tensor: usize) -> Vec<Approx> {
        let len = match tensor {
            BIAS => self.descriptor.bias_elements(),
            _ => self.call.descriptor.extents()[tensor].span(self.descriptor.gradient_strides()[tensor]),
        };
        if scenario.is_lost() {
            return vec![Approx::ANY; len];
        }
        let mut elements = vec![Approx::exact(GAP); len];
        for at in self.rows(tensor) {
            let element = if scenario.is_spoiled(at[0]) { Approx::ANY } else { Approx::exact(0) };
            elements[self.row(tensor, at)].fill(element);
        }
        elements
    }

    /// The results for one KV head of a sequence, each with its tensor and its first element.
    fn differentiate(&self, [sequence, kv_head]: [usize; 2], head: &Backward<T>, stride: usize) -> Vec<Piece> {
        let Attention { heads, kv_heads, qk_dim, v_dim, .. } = self.call.descriptor;
        let ([queries, keys], group) = (self.call.lengths(sequence), self.call.descriptor.group());
        let unsampled = |len| vec![Approx::FINITE; len];
        let of_query = |row: usize| {
            let at @ [_, query, index] = [sequence, row / group, kv_head * group + row % group];
            let found = (sequence + query * heads + index).is_multiple_of(stride).then(|| head.of_query(query, index));
            let (of_query, bias) = found.map_or_else(|| (unsampled(qk_dim), unsampled(keys)), |of| (of.query, of.bias));
            [(0, at, of_query), (BIAS, at, if self.descriptor.bias { bias } else { Vec::new() })]
        };
        let of_key = |key: usize| {
            let is_sampled = (sequence + key * kv_heads + kv_head).is_multiple_of(stride);
            let [of_key, of_value] = if is_sampled { head.of_key(key) } else { [qk_dim, v_dim].map(unsampled) };
            [(1, [sequence, key, kv_head], of_key), (2, [sequence, key, kv_head], of_value)]
        };
        let rows = (0..queries * group).into_par_iter().map(of_query).chain((0..keys).into_par_iter().map(of_key));
        rows.flatten_iter().map(|(tensor, at, row)| (tensor, self.row(tensor, at).start, row)).collect()
    }
}

type Piece = (usize, usize, Vec<Approx>);

impl<'a, T: Float> Pass<'a, T> {
    /// The backward pass of a call that gave `results`. The reference takes those as they are.
    pub fn new(
        rig: &mut Rig,
        (call, operands): (&'a HostAttention<T>, DeviceAttention<T>),
        scenario: &Scenario,
        descriptor: AttentionBackward,
        results: Results<T>,
        gradient: impl Upstream,
    ) -> Result<Self, Failure> {
        let (output, log_sum_exp) = (results.output, results.log_sum_exp.expect("a backward pass has one"));
        let (outputs, statistics) = (rig.download("output", &output)?, rig.download("log-sum-exp", &log_sum_exp)?);
        let (layout, strides) = (Layout { call, descriptor }, descriptor.gradient_strides()[3]);
        let statistic = |[sequence, query, head]: [usize; 3]| statistics[call.row(4, sequence, query, head).start];
        let is_sound = |sequence: usize| !scenario.is_lost() && !scenario.is_spoiled(sequence);

        let mut upstream = vec![T::POISON; call.descriptor.extents()[3].span(strides)];
        for at @ [_, query, head] in layout.rows(0).filter(|at| is_sound(at[0])) {
            let is_swallowed = statistic(at).is_finite() && statistic(at) < SWALLOWED;
            for (dim, slot) in upstream[call.row_by(strides, 3, at)].iter_mut().enumerate() {
                *slot = T::nearest(if is_swallowed { 0.0 } else { gradient(&mut rig.random, [query, head, dim]) });
            }
        }
        let saved = |at @ [sequence, query, head]: [usize; 3]| {
            let output = &outputs[call.row(3, sequence, query, head)];
            Saved::new(&upstream[call.row_by(strides, 3, at)], output, statistic(at).into())
        };

        let (Attention { batch, heads, kv_heads, .. }, stride) = (call.descriptor, sampling_stride(call));
        let differentiate = |at @ [sequence, kv_head]: [usize; 2]| {
            let head = Backward::new(call, sequence, kv_head, |query, head| saved([sequence, query, head]));
            layout.differentiate(at, &head, stride)
        };
        let sound = (0..batch * kv_heads).into_par_iter().map(|at| [at / kv_heads, at % kv_heads]);
        let pieces: Vec<Piece> = sound.filter(|at| is_sound(at[0])).flat_map_iter(differentiate).collect();
        let mut expected = [0, 1, 2, BIAS].map(|tensor| layout.zeros(scenario, tensor));
        for (tensor, start, row) in pieces {
            expected[tensor][start..][..row.len()].copy_from_slice(&row);
        }

        let of_sink = |head: usize| {
            if !(0..batch).all(is_sound) {
                return Approx::ANY;
            }
            let terms: Vec<_> =
                layout.rows(0).filter(|at| at[2] == head).map(|at| saved(at).sink_term(call.sinks[head])).collect();
            let inherited: f64 = terms.iter().map(|term| term.allowance.powi(2)).sum();
            Approx::sum(terms.iter().map(|term| term.value)).widened(inherited.sqrt())
        };
        let expected_sinks = (0..heads).filter(|_| descriptor.sinks).map(of_sink).collect();
        Ok(Self { layout, operands, output, log_sum_exp, upstream, expected, expected_sinks })
    }

    /// The elements of one head of a sequence's token in a gradient.
    pub fn row(&self, tensor: usize, at: [usize; 3]) -> Range<usize> {
        self.layout.row(tensor, at)
    }

    /// Runs it and checks it, and returns the gradients of [`NAMES`]. Then a graph that was captured before the output's
    /// gradient was there must give the same bits, or for an unordered sum right ones.
    pub fn verify(
        &self,
        rig: &Rig,
        plan: &Plan<AttentionBackward>,
        workspace: &mut Workspace,
    ) -> Result<Vec<Vec<T>>, Failure> {
        self.verify_with(rig, |views| plan.run(&rig.stream, views, workspace))
    }

    /// The same with another way to run it.
    pub fn verify_with(
        &self,
        rig: &Rig,
        mut run: impl FnMut(BackwardViews<'_, T>) -> flashweld::Result<()>,
    ) -> Result<Vec<Vec<T>>, Failure> {
        let (upstream, mut first) = (rig.upload(&self.upstream)?, self.blank(rig)?);
        run(self.views(&upstream, &mut first))?;
        let (tensors, sinks) = first.download(rig)?;
        let fault = |(tensor, actual): (usize, &Vec<T>)| {
            let fault = rig.expect_values(NAMES[tensor], actual, &self.expected[tensor]).err()?;
            let rows = self.layout.rows(tensor).map(|at| (at, self.row(tensor, at)));
            Some(format!("{fault}, {}", locate(rows, actual, &self.expected[tensor])))
        };
        let mut faults: Vec<String> = tensors.iter().enumerate().filter_map(fault).collect();
        faults.extend(rig.expect_values("dSinks", &sinks, &self.expected_sinks).err().map(|fault| fault.to_string()));
        if !faults.is_empty() {
            return Err(Failure::Mismatch(format!("\n      {}\n     ", faults.join("\n      "))));
        }

        let (mut upstream, mut again) = (rig.output(self.upstream.len())?, self.blank(rig)?);
        let graph = rig.stream.capture(|| run(self.views(&upstream, &mut again)))?;
        rig.stream.write(upstream.view_mut(), &self.upstream)?;
        for replay in 0..REPLAYS {
            rig.stream.replay(&graph)?;
            let (later, later_sinks) = again.download(rig)?;
            for (((name, later), first), expected) in NAMES.iter().zip(&later).zip(&tensors).zip(&self.expected) {
                if self.layout.descriptor.unordered && *name == NAMES[0] {
                    rig.expect_values(name, later, expected)?;
                    continue;
                }
                let [later, first] = [later, first].map(|actual| specified(actual, expected));
                same_bits(&format!("{name} in replay {replay}"), &later, &first)?;
            }
            let [later, first] = [&later_sinks, &sinks].map(|actual| specified(actual, &self.expected_sinks));
            same_bits(&format!("dSinks in replay {replay}"), &later, &first)?;
        }
        Ok(tensors)
    }

    fn blank(&self, rig: &Rig) -> Result<Gradients<T>, Failure> {
        let (descriptor, [queries, keys, values, bias]) = (self.layout.descriptor, &self.expected);
        Ok(Gradients {
            inputs: [blank(rig, queries)?, blank(rig, keys)?, blank(rig, values)?],
            bias: descriptor.bias.then(|| blank(rig, bias)).transpose()?,
            sinks: descriptor.sinks.then(|| blank(rig, &self.expected_sinks)).transpose()?,
        })
    }

    fn views<'b>(&'b self, upstream: &'b Guarded<T>, gradients: &'b mut Gradients<T>) -> BackwardViews<'b, T> {
        BackwardViews {
            inputs: self.operands.input_views(),
            extras: self.operands.extras(),
            output: self.output.view(),
            log_sum_exp: self.log_sum_exp.view(),
            output_gradient: upstream.view(),
            gradients: gradients.inputs.each_mut().map(Guarded::view_mut),
            bias_gradient: gradients.bias.as_mut().map(Guarded::view_mut),
            sink_gradient: gradients.sinks.as_mut().map(Guarded::view_mut),
        }
    }
}

impl<T: Float> Gradients<T> {
    /// Those of [`NAMES`] that it has, and that of the sinks.
    fn download(&self, rig: &Rig) -> Result<(Vec<Vec<T>>, Vec<f32>), Failure> {
        let tensors = self.inputs.iter().chain(&self.bias).zip(NAMES).map(|(tensor, name)| rig.download(name, tensor));
        let sinks = self.sinks.as_ref().map(|sinks| rig.download("dSinks", sinks)).transpose()?;
        Ok((tensors.collect::<Result<_, _>>()?, sinks.unwrap_or_default()))
    }
}

/// The elements, with zeros for those that junk leaves unspecified.
fn specified<E: Float>(actual: &[E], expected: &[Approx]) -> Vec<E> {
    actual.iter().zip(expected).map(|(&got, &want)| if want == Approx::ANY { E::zeroed() } else { got }).collect()
}
