//! [`QuantizeTensor`] and [`DequantizeTensor`].

use flashweld::{
    DequantizeTensor, Device, Dtype, Extent, Plan, QuantizeTensor, QuantizedShape, QuantizedTensor, Strategy, Strides,
    View, Workspace,
};

use super::variants::{CONVERSIONS, label};
use crate::{
    Approx, Case, Failure, Float, Guarded, Rig,
    cases::flash::verify::{GAP, blank},
    data::{HostQuantized, Random},
    reference::{Quantizing, dequantized},
    with_dtype,
};

/// What the floats hold.
#[derive(Debug, Clone, Copy)]
enum Rows {
    /// Another size for each token and head, and a mean that drifts along the tokens.
    Varied,
    /// Those, among rows that are zero, constant, tiny, subnormal, far from zero or one outlier.
    Mixed,
    /// Odd halves beside the largest code, which are all ties.
    Ties,
    All(f32),
    Tiny,
}

/// The batch, the tokens and the heads of each call, and its rows.
const CALLS: [([usize; 3], Rows); 9] = [
    ([1, 1, 1], Rows::Varied),
    ([2, 129, 3], Rows::Varied),
    ([1, 700, 1], Rows::Varied),
    ([3, 5, 17], Rows::Varied),
    ([2, 140, 1], Rows::Mixed),
    ([1, 9, 2], Rows::Ties),
    ([1, 130, 1], Rows::All(0.0)),
    ([1, 130, 1], Rows::All(-100.0)),
    ([1, 130, 1], Rows::Tiny),
];

/// Both directions for one tensor.
pub(in crate::cases) struct Codec {
    there: Plan<QuantizeTensor>,
    back: Plan<DequantizeTensor>,
}

impl Codec {
    /// The strides are those of the floats that are read, and of those that are written.
    pub fn plan(
        device: &Device,
        shape: QuantizedShape,
        dtype: Dtype,
        strides: [Strides; 2],
    ) -> flashweld::Result<Self> {
        Ok(Self {
            there: QuantizeTensor { shape, dtype, strides: Some(strides[0]) }.plan(device)?,
            back: DequantizeTensor { shape, dtype, strides: Some(strides[1]) }.plan(device)?,
        })
    }

    pub fn shape(&self) -> QuantizedShape {
        self.there.descriptor().shape
    }

    pub fn workspace_bytes(&self) -> usize {
        self.there.workspace_bytes().max(self.back.workspace_bytes())
    }

    pub fn quantize<T: Float>(
        &self,
        rig: &Rig,
        floats: View<'_, T>,
        workspace: &mut Workspace,
    ) -> Result<QuantizedTensor, Failure> {
        let mut tensor = HostQuantized::poisoned(self.shape()).upload(rig)?;
        self.there.run(&rig.stream, floats, &mut tensor, workspace)?;
        Ok(tensor)
    }

    /// Dequantizes, and checks the floats.
    pub fn dequantize<T: Float>(
        &self,
        rig: &Rig,
        tensor: &QuantizedTensor,
        workspace: &mut Workspace,
    ) -> Result<Vec<T>, Failure> {
        let (host, extent) = (HostQuantized::download(rig, tensor)?, self.shape().extent);
        let strides = self.back.descriptor().strides.unwrap_or(extent.token_major());
        let mut expected = vec![Approx::exact(GAP); extent.span(strides)];
        for row in 0..host.shape.rows() {
            expected[start(host.place(row), strides)..][..extent.dim].copy_from_slice(&dequantized(&host, row));
        }
        let mut floats: Guarded<T> = blank(rig, &expected)?;
        self.back.run(&rig.stream, tensor, floats.view_mut(), workspace)?;
        let floats = rig.download("dequantized floats", &floats)?;
        rig.expect_values("dequantized floats", &floats, &expected).map(|()| floats)
    }
}

/// The first element of the row of a batch entry, token and head.
pub(super) fn start([batch, token, head]: [usize; 3], strides: Strides) -> usize {
    batch * strides.batch + token * strides.token + head * strides.head
}

pub(super) fn cases() -> impl Iterator<Item = Case> {
    CONVERSIONS.into_iter().map(|(dtype, dim, strategy)| case("", dtype, dim, strategy))
}

pub(super) fn case(prefix: &str, dtype: Dtype, dim: usize, strategy: Strategy) -> Case {
    let plan = move |device: &Device| {
        let plan = |(index, ([batch, tokens, heads], rows)): (usize, ([usize; 3], Rows))| {
            let extent = Extent { batch, tokens, heads, dim };
            let gap = if dtype == Dtype::F32 { 3 } else { 8 };
            let layouts =
                [extent.token_major(), extent.head_major(), Extent { dim: dim + gap, ..extent }.token_major()];
            let strides = [index, index + 1].map(|index| layouts[index % layouts.len()]);
            Ok((Codec::plan(device, QuantizedShape { extent, strategy }, dtype, strides)?, rows))
        };
        CALLS.into_iter().enumerate().map(plan).collect::<flashweld::Result<Vec<_>>>()
    };
    let name = format!("quantized: {prefix}convert {dtype:?} dim={dim} {}", label(Some(strategy))).to_lowercase();
    Case::new(name, plan, move |rig, calls| {
        let mut workspace = rig.workspace(calls.iter().map(|call| call.0.workspace_bytes()).fold(0, usize::max))?;
        for (codec, rows) in calls {
            with_dtype!(dtype, check(rig, codec, *rows, &mut workspace)).map_err(|failure| {
                let (there, back) = (codec.there.descriptor(), codec.back.descriptor());
                failure.within(|fault| {
                    format!("{fault}; {rows:?} {:?} from {:?} to {:?}", there.shape.extent, there.strides, back.strides)
                })
            })?;
        }
        Ok(())
    })
}

fn element(rows: Rows, [_, token, head]: [usize; 3], dim: usize, largest: i32, random: &mut Random) -> f32 {
    let drift = ((token / 100 + 3 * head + 7 * dim) as f32).sin();
    match (rows, token % 9) {
        (Rows::All(value), _) => value,
        (Rows::Ties, _) if dim == token => largest as f32,
        (Rows::Ties, _) => random.within(0..14) as f32 - 6.5,
        (Rows::Tiny, _) | (Rows::Mixed, 1) => 1e-30 * random.bell(),
        (Rows::Mixed, 2) => 0.0,
        (Rows::Mixed, 3) => 2.5,
        (Rows::Mixed, 4) => 1e-41 * random.bell(),
        (Rows::Mixed, 5) => 100.0 + random.bell(),
        (Rows::Mixed, 6) => f32::from(dim == token % 16) * -900.0,
        _ => drift + [1.0, 0.2, 3.0][(token + head) % 3] * random.bell(),
    }
}

fn check<T: Float>(rig: &mut Rig, codec: &Codec, rows: Rows, workspace: &mut Workspace) -> Result<(), Failure> {
    let shape @ QuantizedShape { extent, strategy } = codec.shape();
    let given = HostQuantized::random(shape, &mut rig.random);
    let strides = codec.there.descriptor().strides.unwrap_or(extent.token_major());
    let range = |row: usize| start(given.place(row), strides)..start(given.place(row), strides) + extent.dim;
    let mut floats = vec![T::POISON; extent.span(strides)];
    for row in 0..shape.rows() {
        for (dim, slot) in floats[range(row)].iter_mut().enumerate() {
            *slot = T::nearest(element(rows, given.place(row), dim, strategy.precision.largest(), &mut rig.random));
        }
    }
    let tensor = codec.quantize(rig, rig.upload(&floats)?.view(), workspace)?;
    let found = HostQuantized::download(rig, &tensor)?;
    let widened = |row| floats[range(row)].iter().map(|&element| element.into()).collect();
    let rule = Quantizing::new(&found, (0..shape.rows()).map(widened));
    rig.expect_values("means, by batch, block, head and dimension", &found.means, &rule.means())?;
    let [scales, zero_points] = rule.grids();
    rig.expect_values("scales, by batch, token or block, and head", &found.scales, &scales)?;
    rig.expect_values("zero points", &found.zero_points, &zero_points)?;
    if let Some(([row, dim], [code, exact])) = rule.wrong_code() {
        let [batch, token, head] = found.place(row);
        let place = format!("batch entry {batch}, token {token}, head {head}, dimension {dim}");
        return Err(Failure::Mismatch(format!("the code of {place} is {code}, and should be nearest to {exact:.4}")));
    }
    codec.dequantize::<T>(rig, &tensor, workspace)?;
    if matches!(rows, Rows::Varied) {
        codec.dequantize::<T>(rig, &given.upload(rig)?, workspace)?;
    }
    Ok(())
}
