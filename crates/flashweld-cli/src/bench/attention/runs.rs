//! The operands of `flashweld bench attention`, and the timing and checking of one call.

use std::ops::Range;

use flashweld::{
    Attention, AttentionBackward, AttentionViews, BackwardViews, Buffer, Device, Error, MaskKind, Operand, Plan,
    QuantizedAttention, QuantizedAttentionPlan, Workspace,
};
use flashweld_check::{
    Approx, Float, Rig,
    data::{DeviceAttention, HostAttention, Random},
    reference::{Backward, KvHead, Saved},
};
use rayon::prelude::*;

use super::modes::Mode;
use crate::bench::meter::time_briefly;

/// The rows that are compared with the reference come from this many heads.
const CHECKED_HEADS: usize = 4;
/// A boolean mask hides one key in this many.
const HIDDEN_ONE_IN: u8 = 8;
/// The results, in the order of [`Attention::extents`].
const RESULTS: [&str; 4] = ["dQ", "dK", "dV", "output"];
const OUTPUT: usize = 3;

/// The most elements of queries, keys, values, output, log-sum-exp and mask that any shape has.
pub type Lens = [usize; 6];

/// The inner error is a refusal that only this way meets, which is a result too.
pub type Refusable<T> = Result<T, String>;

pub enum Planned {
    Forward(Plan<Attention>),
    /// The forward pass is not timed.
    Backward(Plan<Attention>, Box<Plan<AttentionBackward>>),
    Quantized(Box<QuantizedAttentionPlan>),
}

/// Operands that are large enough for every shape.
pub struct Bench<T> {
    rig: Rig,
    host: HostAttention<T>,
    operands: DeviceAttention<T>,
    results: [Buffer<T>; 4],
    log_sum_exp: Buffer<f32>,
    /// The gradient of the output.
    upstream: (Vec<T>, Buffer<T>),
}

/// Some rows of one of [`RESULTS`], and what they should hold.
pub struct Sample {
    result: usize,
    rows: Vec<Range<usize>>,
    expected: Vec<Approx>,
    /// What the error is measured from.
    exact: Vec<f64>,
}

pub struct Measured {
    pub seconds: f64,
    /// The root mean square of each result's error, relative to that of the result.
    pub errors: Vec<f64>,
    /// The least cosine of a result to the reference.
    pub cosine: f64,
    /// How a result is outside its tolerance.
    pub fault: Option<String>,
    pub kernel: String,
    pub workspace_bytes: usize,
}

impl Planned {
    /// `call` is `shape` with the algorithm and the switches that are timed.
    pub fn new(device: &Device, mode: &Mode, shape: Attention, call: Attention) -> flashweld::Result<Self> {
        Ok(match *mode {
            Mode::Forward => Self::Forward(Plan::attention(device, call)?),
            Mode::Backward { one_pass, unordered } => {
                let [shape, call] = [shape, call].map(|descriptor| Attention { log_sum_exp: true, ..descriptor });
                let (forward, backward) = rayon::join(
                    || Plan::attention(device, shape),
                    || {
                        Plan::attention_backward(
                            device,
                            AttentionBackward { one_pass, unordered, ..AttentionBackward::new(call) },
                        )
                    },
                );
                Self::Backward(forward?, Box::new(backward?))
            }
            Mode::Quantized(_, strategies) => {
                Self::Quantized(Box::new(QuantizedAttention { attention: call, strategies }.plan(device)?))
            }
        })
    }

    /// The workspace and the kernels of what is timed.
    fn needs(&self) -> (usize, String) {
        match self {
            Self::Forward(plan) => (plan.workspace_bytes(), plan.explain()),
            Self::Backward(_, plan) => (plan.workspace_bytes(), plan.explain()),
            Self::Quantized(plan) => (plan.workspace_bytes(), plan.explain()),
        }
    }
}

pub fn generate<T: Float>(descriptor: Attention, [queries, keys, values, .., mask]: Lens) -> HostAttention<T> {
    let random = &mut Random::new(0);
    let mut host = HostAttention::new(descriptor, [queries, keys, values].map(|len| random.normals(len)));
    match descriptor.mask.map(|mask| mask.kind) {
        Some(MaskKind::Bias) => host.bias = random.normals(mask),
        Some(MaskKind::Boolean) => {
            host.mask = vec![0; mask];
            random.fill_chunks(&mut host.mask, 1 << 20, |random, _, bytes| {
                random.fill(bytes);
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte % HIDDEN_ONE_IN > 0));
            });
        }
        None => {}
    }
    host
}

/// About `count` evenly spaced indices, starting with the very last.
fn spaced(len: usize, count: usize) -> impl IndexedParallelIterator<Item = usize> {
    (0..len).into_par_iter().rev().step_by(len.div_ceil(count))
}

impl Sample {
    fn new(result: usize, rows: Vec<(Range<usize>, Vec<Approx>)>) -> Self {
        let (rows, expected): (_, Vec<_>) = rows.into_iter().unzip();
        let expected = expected.concat();
        Self { result, rows, exact: expected.iter().map(|element| element.value).collect(), expected }
    }
}

impl<T: Float> Bench<T> {
    pub fn new(device: &Device, host: HostAttention<T>, lens: Lens, is_backward: bool) -> anyhow::Result<Self> {
        let mut rig = Rig::aligned(device, 1)?;
        let [queries, keys, values, upstream, log_sum_exp, _] = if is_backward { lens } else { [1; 6] };
        let [queries, keys, values, output] =
            [queries, keys, values, lens[OUTPUT]].map(|len| Buffer::zeros(device, len));
        let gradient = rig.random.normals(upstream);
        let uploaded = Buffer::from_slice(device, &gradient)?;
        Ok(Self {
            operands: host.upload(&rig)?,
            results: [queries?, keys?, values?, output?],
            log_sum_exp: Buffer::zeros(device, log_sum_exp)?,
            upstream: (gradient, uploaded),
            rig,
            host,
        })
    }

    /// About `rows` rows of the output of a shape.
    pub fn sample_output(&mut self, descriptor: Attention, rows: usize) -> Sample {
        self.host.descriptor = descriptor;
        let (host, Attention { batch, heads, .. }) = (&self.host, descriptor);
        let attend = |index: usize| {
            let (sequence, head) = (index / heads, index % heads);
            let kv = KvHead::new(host, sequence, head / descriptor.group());
            spaced(host.lengths(sequence)[0], rows.div_ceil(CHECKED_HEADS))
                .map(move |query| (host.row(OUTPUT, sequence, query, head), kv.attend(query, head).output))
        };
        Sample::new(OUTPUT, spaced(batch * heads, CHECKED_HEADS).flat_map(attend).collect())
    }

    /// Runs the forward pass, and gives about `rows` rows of each gradient that follows from its results. If `is_exact`,
    /// errors are measured from the gradients that follow from an exact forward pass.
    pub fn sample_gradients(
        &mut self,
        forward: &Plan<Attention>,
        rows: usize,
        is_exact: bool,
    ) -> anyhow::Result<Vec<Sample>> {
        self.host.descriptor = *forward.descriptor();
        let (stream, host) = (&self.rig.stream, &self.host);
        let views = self.operands.views(self.results[OUTPUT].view_mut(), Some(self.log_sum_exp.view_mut()));
        forward.run(stream, views, &mut Workspace::new(stream.device(), forward.workspace_bytes())?)?;
        let (outputs, statistics) =
            (stream.to_vec(self.results[OUTPUT].view())?, stream.to_vec(self.log_sum_exp.view())?);
        let upstream = &self.upstream.0;

        let mut samples = gradient_rows(host, rows, |sequence, kv_head| {
            Backward::new(host, sequence, kv_head, |query, head| {
                let [row, statistic] = [OUTPUT, 4].map(|tensor| host.row(tensor, sequence, query, head));
                Saved::new(&upstream[row.clone()], &outputs[row], statistics[statistic.start].into())
            })
        });
        if is_exact {
            let exact =
                gradient_rows(host, rows, |sequence, kv_head| Backward::exact(host, sequence, kv_head, upstream));
            samples.iter_mut().zip(exact).for_each(|(sample, exact)| sample.exact = exact.exact);
        }
        Ok(samples)
    }

    pub fn measure(&mut self, mode: &Mode, plan: &Planned, samples: &[Sample]) -> anyhow::Result<Refusable<Measured>> {
        let (stream, (workspace_bytes, kernel)) = (&self.rig.stream, plan.needs());
        let mut workspace = match Workspace::new(stream.device(), workspace_bytes) {
            Err(error @ Error::OutOfMemory { .. }) => return Ok(Err(error.to_string())),
            other => other?,
        };
        // The way before this one left the right result there.
        for (sample, row) in samples.iter().flat_map(|sample| sample.rows.iter().map(move |row| (sample, row))) {
            stream
                .write(self.results[sample.result].slice_mut(row.clone())?, &vec![T::nearest(f32::NAN); row.len()])?;
        }
        let ([gradients @ .., output], inputs, extras) =
            (&mut self.results, self.operands.input_views(), self.operands.extras());
        let seconds = time_briefly(stream, || match plan {
            Planned::Forward(plan) => plan.run(stream, self.operands.views(output.view_mut(), None), &mut workspace),
            Planned::Backward(_, plan) => {
                let (saved, gradients) =
                    ((output.view(), self.log_sum_exp.view()), gradients.each_mut().map(Buffer::view_mut));
                let views = BackwardViews::new(inputs, saved, self.upstream.1.view(), gradients);
                plan.run(stream, BackwardViews { extras, ..views }, &mut workspace)
            }
            Planned::Quantized(plan) => {
                let views = AttentionViews::new(inputs.map(Operand::Floats), output.view_mut());
                plan.run(stream, AttentionViews { extras, ..views }, &mut workspace)
            }
        })?;

        let mut measured = Measured { seconds, errors: Vec::new(), cosine: 1.0, fault: None, kernel, workspace_bytes };
        for Sample { result, rows, expected, exact } in samples {
            let mut actual = Vec::new();
            for row in rows {
                actual.extend(stream.to_vec(self.results[*result].slice(row.clone())?)?);
            }
            let sum = |term: fn(f64, f64) -> f64| -> f64 {
                actual.iter().zip(exact).map(|(&got, &want)| term(got.into(), want)).sum()
            };
            let squares = sum(|_, want| want * want);
            let cosine = sum(|got, want| got * want) / (squares * sum(|got, _| got * got)).sqrt();
            let fault = match mode.least_cosine() {
                Some(least) => self.rig.expect_at_most("one minus the cosine", 1.0 - cosine, 1.0 - least),
                None => self.rig.expect_values(RESULTS[*result], &actual, expected),
            };
            measured.errors.push((sum(|got, want| (got - want).powi(2)) / squares).sqrt());
            measured.cosine = measured.cosine.min(cosine);
            measured.fault = measured.fault.or(fault.err().map(|fault| fault.to_string()));
        }
        Ok(Ok(measured))
    }
}

/// About `rows` rows of each gradient. `gather` takes a sequence and a KV head.
fn gradient_rows<'a, T: Float>(
    host: &HostAttention<T>,
    rows: usize,
    gather: impl Fn(usize, usize) -> Backward<'a, T> + Sync,
) -> Vec<Sample> {
    let (Attention { batch, kv_heads, .. }, group) = (host.descriptor, host.descriptor.group());
    let differentiate = |index: usize| {
        let (sequence, kv_head) = (index / kv_heads, index % kv_heads);
        let (backward, [queries, keys]) = (gather(sequence, kv_head), host.lengths(sequence));
        let of_query = |row: usize| {
            let (query, head) = (row / group, kv_head * group + row % group);
            (0, host.row(0, sequence, query, head), backward.of_query(query, head).query)
        };
        let of_key = |key: usize| {
            (1..).zip(backward.of_key(key)).map(move |(at, row)| (at, host.row(at, sequence, key, kv_head), row))
        };
        let each = rows.div_ceil(CHECKED_HEADS);
        spaced(queries * group, each).map(of_query).chain(spaced(keys, each).flat_map_iter(of_key)).collect::<Vec<_>>()
    };
    let found: Vec<_> = spaced(batch * kv_heads, CHECKED_HEADS).flat_map_iter(differentiate).collect();
    let mut by_result = [const { Vec::new() }; 3];
    found.into_iter().for_each(|(result, row, expected)| by_result[result].push((row, expected)));
    by_result.into_iter().enumerate().map(|(result, rows)| Sample::new(result, rows)).collect()
}
