//! Runs one quantized attention call, and compares it with attention over what its codes stand for.

use flashweld::{
    Attention, AttentionViews, Device, Extent, Operand, QuantizedAttention, QuantizedAttentionPlan, QuantizedShape,
    QuantizedTensor, View, Workspace,
};
use rayon::prelude::*;

use super::{
    convert::{Codec, start},
    variants::Strategies,
};
use crate::{
    Approx, Failure, Float, Guarded, Rig,
    approx::FEW_ROUNDINGS,
    cases::flash::verify::{Expected, Results},
    data::{Content, DeviceAttention, HostAttention, HostQuantized, Random, Scenario},
    reference::KvHead,
};

/// Where the operands come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// The scenario's own.
    Content,
    /// Queries and keys with another size for each token, and another mean for each head and block.
    Drifting,
    /// Those, with keys whose mean is 100 times their spread.
    FarKeys,
    /// Random codes, scales, zero points and means, which no quantizer made.
    Codes,
    /// Elements of variance 1. The output must be near that of exact attention.
    Normal { key_mean: f32, least_cosine: f64 },
    /// Queries of 0 and values of 100, which so is the output.
    Hundreds,
}

/// The conversions of each operand that has a strategy. They read the call's floats, and write contiguous ones.
pub(super) struct Codecs(pub [Option<Codec>; 3]);

pub(super) struct Planned {
    pub scenario: Scenario,
    pub attend: QuantizedAttentionPlan,
    codecs: Codecs,
}

impl Codecs {
    pub fn plan(device: &Device, call: &Attention, strategies: Strategies) -> flashweld::Result<Self> {
        let [queries, keys, values] = [0, 1, 2].map(|at| {
            let (extent, strides) = (call.extents()[at], call.tensor_strides()[at]);
            let plan = |strategy| {
                Codec::plan(device, QuantizedShape { extent, strategy }, call.dtype, [strides, extent.token_major()])
            };
            strategies[at].map(plan).transpose()
        });
        Ok(Self([queries?, keys?, values?]))
    }

    pub fn workspace_bytes(&self) -> usize {
        self.0.iter().flatten().map(Codec::workspace_bytes).fold(0, usize::max)
    }

    pub fn quantize<T: Float>(
        &self,
        rig: &Rig,
        floats: [View<'_, T>; 3],
        workspace: &mut Workspace,
    ) -> Result<[Option<QuantizedTensor>; 3], Failure> {
        let [queries, keys, values] =
            [0, 1, 2].map(|at| self.0[at].as_ref().map(|codec| codec.quantize(rig, floats[at], workspace)).transpose());
        Ok([queries?, keys?, values?])
    }
}

impl Planned {
    pub fn new(device: &Device, scenario: &Scenario, strategies: Strategies) -> flashweld::Result<Self> {
        let attend = QuantizedAttention { attention: scenario.descriptor, strategies }.plan(device)?;
        Ok(Self { scenario: scenario.clone(), attend, codecs: Codecs::plan(device, &scenario.descriptor, strategies)? })
    }

    pub fn workspace_bytes(&self) -> usize {
        self.attend.workspace_bytes().max(self.codecs.workspace_bytes())
    }

    fn run<T: Float>(
        &self,
        rig: &Rig,
        (floats, tensors): (&DeviceAttention<T>, &[Option<QuantizedTensor>; 3]),
        results: &mut Results<T>,
        workspace: &mut Workspace,
    ) -> flashweld::Result<()> {
        let views = AttentionViews::new(operands(floats.input_views(), tensors), results.output.view_mut());
        let log_sum_exp = results.log_sum_exp.as_mut().map(Guarded::view_mut);
        self.attend.run(&rig.stream, AttentionViews { log_sum_exp, extras: floats.extras(), ..views }, workspace)
    }
}

/// Each tensor that there is, and otherwise the floats.
pub(super) fn operands<'a, T: Copy>(
    floats: [View<'a, T>; 3],
    tensors: &'a [Option<QuantizedTensor>; 3],
) -> [Operand<'a, T>; 3] {
    [0, 1, 2].map(|at| tensors[at].as_ref().map_or(Operand::Floats(floats[at]), Operand::Quantized))
}

/// The floats of a call. Tokens that belong to no sequence are quantized too, so they get numbers.
pub(super) fn generate<T: Float>(scenario: &Scenario, source: Source, random: &mut Random) -> HostAttention<T> {
    let element = |random: &mut Random, tensor: usize, [token, head, dim]: [usize; 3]| {
        let sign = if (head + dim * dim / 3).is_multiple_of(2) { 1.0 } else { -1.0 };
        let mut drifting = || {
            let drift = ((token / 128 + 3 * head + 5 * tensor + 7 * dim) as f32).sin();
            drift + [1.0, 0.5, 1.7][(token + head) % 3] * random.bell()
        };
        match (source, tensor) {
            (Source::Hundreds, _) => [0.0, 1.0, 100.0][tensor],
            (Source::Normal { key_mean, .. }, 1) => sign * key_mean + random.bell(),
            (Source::Normal { .. }, _) | (_, 2) => random.bell(),
            (Source::FarKeys, 1) => sign * 100.0 + drifting(),
            _ => drifting(),
        }
    };
    let mut call = match source {
        Source::Content => HostAttention::<T>::random(scenario, random),
        _ => HostAttention::filled(scenario, random, element),
    };
    for (tensor, floats) in call.inputs.iter_mut().enumerate() {
        let Extent { batch, tokens, heads, dim } = scenario.descriptor.extents()[tensor];
        let strides = scenario.descriptor.tensor_strides()[tensor];
        for row in 0..batch * tokens * heads {
            let row = &mut floats[start([row / heads / tokens, row / heads % tokens, row % heads], strides)..][..dim];
            if f64::is_nan(row[0].into()) {
                row.fill_with(|| T::nearest(random.bell()));
            }
        }
    }
    call
}

/// Makes the reference read what the tensors stand for. Integer operands stay rotated, which changes no score.
fn decode<T: Float>(
    rig: &Rig,
    call: &mut HostAttention<T>,
    (codecs, tensors): (&Codecs, &[Option<QuantizedTensor>; 3]),
    workspace: &mut Workspace,
) -> Result<(), Failure> {
    let is_integer = tensors[..2].iter().all(Option::is_some);
    call.product_error = if is_integer { FEW_ROUNDINGS } else { 0.0 };
    for (at, pair) in codecs.0.iter().zip(tensors).enumerate() {
        let (Some(codec), Some(tensor)) = pair else { continue };
        let mut decoded = Vec::new();
        if is_integer && at < 2 {
            let (host, mut largest) = (HostQuantized::download(rig, tensor)?, 0.0);
            for row in 0..host.shape.rows() {
                let mut squares = 0.0;
                decoded.extend(
                    host.decode(row).inspect(|[_, size]| squares += size * size).map(|[value, _]| value as f32),
                );
                largest = f64::max(largest, squares);
            }
            // The terms of the codes, zero points and means may be far larger than their sum.
            call.product_error *= largest.sqrt();
        } else {
            decoded.extend(codec.dequantize::<T>(rig, tensor, workspace)?.into_iter().map(|value| value.into() as f32));
        }
        if !decoded.iter().all(|value| value.is_finite()) {
            return Err(Failure::Mismatch(format!("quantized operand {at} has a scale or a mean that is not finite")));
        }
        call.decoded[at] = Some(decoded);
    }
    Ok(())
}

/// Attends over given tensors. Quantizing their floats in the call must then give the same bits.
pub(super) fn check<T: Float>(
    rig: &mut Rig,
    planned: &Planned,
    source: Source,
    workspace: &mut Workspace,
) -> Result<(), Failure> {
    let Planned { scenario, codecs, .. } = planned;
    let mut call = generate::<T>(scenario, source, &mut rig.random);
    let mut floats = call.upload(rig)?;
    let mut tensors = codecs.quantize(rig, floats.input_views(), workspace)?;
    for tensor in tensors.iter_mut().flatten().filter(|_| source == Source::Codes) {
        *tensor = HostQuantized::random(tensor.shape(), &mut rig.random).upload(rig)?;
    }
    decode(rig, &mut call, (codecs, &tensors), workspace)?;
    let expected = Expected::new(&call, scenario);
    if scenario.content == Content::Junk {
        call.corrupt(&mut rig.random);
        floats = call.upload(rig)?;
    }
    let mut results = Results::new(rig, &call.descriptor, &expected)?;
    planned.run(rig, (&floats, &tensors), &mut results, workspace)?;
    if scenario.content == Content::Junk {
        return results.expect(rig, &expected);
    }
    results.expect_by_row(rig, &call, &expected)?;

    if source != Source::Codes {
        let mut again = Results::new(rig, &call.descriptor, &expected)?;
        let graph = rig.stream.capture(|| planned.run(rig, (&floats, &[None, None, None]), &mut again, workspace))?;
        rig.stream.replay(&graph)?;
        if again.bytes(rig)? != results.bytes(rig)? {
            again
                .expect_by_row(rig, &call, &expected)
                .map_err(|of| of.within(|fault| format!("from floats: {fault}")))?;
            return Err(Failure::Mismatch("floats gave other bits than the tensors that they quantize to".into()));
        }
    }
    let output = rig.download("output", &results.output)?;
    match source {
        Source::Hundreds => rig.expect_values("output", &output, &vec![Approx::exact(100); output.len()]),
        Source::Normal { least_cosine, .. } => {
            call.decoded = Default::default();
            rig.expect_at_most(
                "one minus the cosine to exact attention",
                1.0 - cosine(&call, &output),
                1.0 - least_cosine,
            )
        }
        _ => Ok(()),
    }
}

/// That of the output to the reference's, in a call of one sequence and one KV head.
fn cosine<T: Float>(call: &HostAttention<T>, output: &[T]) -> f64 {
    let (kv, heads) = (KvHead::new(call, 0, 0), call.descriptor.heads);
    let rows = (0..call.descriptor.total_queries() * heads).into_par_iter();
    let exact: Vec<f64> =
        rows.flat_map_iter(|row| kv.attend(row / heads, row % heads).output).map(|at| at.value).collect();
    let actual: Vec<f64> = output.iter().map(|&element| element.into()).collect();
    let dot =
        |first: &[f64], second: &[f64]| first.iter().zip(second).map(|(first, second)| first * second).sum::<f64>();
    dot(&exact, &actual) / (dot(&exact, &exact) * dot(&actual, &actual)).sqrt()
}
