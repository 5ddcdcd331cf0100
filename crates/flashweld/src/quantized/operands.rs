//! Brings queries, keys and values to the form that a kernel reads, in the workspace.

use flashweld_core::{attention::quantized::validate_dense, operand::Role};

use super::{DequantizeTensor, OP, QuantizeTensor, QuantizedTensor, tensor::PartViews};
use crate::{
    Attention, AttentionStrides, Device, Element, Error, Plan, QuantizedShape, Result, Strategy, Stream, View, ViewMut,
    Workspace,
};

const NAMES: [&str; 3] = ["queries", "keys", "values"];
/// Each array in the workspace starts at a multiple of this, which suits every device.
const ALIGNMENT: usize = 256;

/// The queries, the keys or the values of a [`crate::QuantizedAttention`].
#[derive(Clone, Copy)]
pub enum Operand<'a, T> {
    /// Floats with the descriptor's strides, which the call quantizes if the descriptor gives them a strategy.
    Floats(View<'a, T>),
    /// A tensor that has the descriptor's strategy already.
    Quantized(&'a QuantizedTensor),
}

impl<'a, T> From<View<'a, T>> for Operand<'a, T> {
    fn from(view: View<'a, T>) -> Self {
        Self::Floats(view)
    }
}

impl<'a, T> From<&'a QuantizedTensor> for Operand<'a, T> {
    fn from(tensor: &'a QuantizedTensor) -> Self {
        Self::Quantized(tensor)
    }
}

/// Hands out disjoint parts of the workspace, after the part that the kernels use.
#[derive(Clone, Default)]
pub(super) struct Room {
    bytes: usize,
}

/// One such part.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    start: usize,
    bytes: usize,
}

impl Room {
    pub fn take(&mut self, bytes: usize) -> Slot {
        let start = self.bytes;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        Slot { start, bytes }
    }
}

impl Slot {
    pub fn of<'a>(self, room: View<'a, u8>) -> Result<View<'a, u8>> {
        room.slice(self.start..self.start + self.bytes)
    }
}

/// The sums over the plans that make up one run.
#[derive(Clone, Default)]
pub(super) struct Totals {
    pub room: Room,
    pub launches: usize,
    pub steps: Vec<String>,
    kernel_bytes: usize,
}

impl Totals {
    pub fn add<D>(&mut self, step: &str, plan: Plan<D>) -> Plan<D> {
        self.kernel_bytes = self.kernel_bytes.max(plan.workspace_bytes().next_multiple_of(ALIGNMENT));
        self.launches += plan.launches();
        self.steps.push(format!("{step}: {}", plan.explain()));
        plan
    }

    pub fn workspace_bytes(&self) -> usize {
        self.kernel_bytes + self.room.bytes
    }

    /// The kernels' workspace, and the room.
    pub fn divide<'a>(&self, workspace: &'a mut Workspace) -> Result<(Workspace, ViewMut<'a, u8>)> {
        workspace.divide(OP, self.kernel_bytes, self.workspace_bytes())
    }
}

/// What is done to an operand that has a strategy.
#[derive(Clone)]
struct Route {
    quantize: Plan<QuantizeTensor>,
    parts: [Slot; 4],
    /// The way back to floats, unless the kernel reads the codes.
    dequantize: Option<(Plan<DequantizeTensor>, Slot)>,
}

/// An operand as its kernel reads it.
pub(super) struct Ready<'a, T> {
    /// Empty if the kernel reads the codes.
    pub floats: View<'a, T>,
    pub codes: Option<PartViews<'a>>,
}

/// The routes of the queries, keys and values.
#[derive(Clone)]
pub(super) struct Routes([Option<Route>; 3]);

impl Routes {
    /// Plans them, and gives the call that reads their results. The first `coded` operands stay quantized.
    pub fn plan(
        device: &Device,
        attention: Attention,
        strategies: [Option<Strategy>; 3],
        coded: usize,
        totals: &mut Totals,
    ) -> Result<(Self, Attention)> {
        attention.validate()?;
        if strategies[1].or(strategies[2]).is_some() {
            validate_dense(attention.keys)?;
        }
        let (dtype, mut strides, mut routes) = (attention.dtype, attention.tensor_strides(), [None, None, None]);
        for (index, strategy) in strategies.into_iter().enumerate() {
            let Some(strategy) = strategy else { continue };
            let (name, shape) = (NAMES[index], QuantizedShape { extent: attention.extents()[index], strategy });
            let quantize = QuantizeTensor { shape, dtype, strides: Some(strides[index]) }.plan(device);
            let quantize = totals.add(&format!("quantize the {name}"), quantize.map_err(about(name))?);
            let bytes = [shape.code_bytes(), 4 * shape.scales(), 4 * shape.zero_points(), 4 * shape.means()];
            let parts = bytes.map(|bytes| totals.room.take(bytes));
            let mut dequantize = None;
            if index >= coded {
                let plan = DequantizeTensor::new(shape, dtype).plan(device).map_err(about(name))?;
                let floats = totals.room.take(shape.rows() * shape.extent.dim * dtype.bytes());
                dequantize = Some((totals.add(&format!("dequantize the {name}"), plan), floats));
            }
            strides[index] = shape.extent.token_major();
            routes[index] = Some(Route { quantize, parts, dequantize });
        }
        let [queries, keys, values, output, log_sum_exp] = strides;
        let strides = attention.strides.map(|_| AttentionStrides { queries, keys, values, output, log_sum_exp });
        Ok((Self(routes), Attention { strides, ..attention }))
    }

    /// Enqueues what each operand needs.
    pub fn run<'a, T: Element>(
        &self,
        stream: &Stream,
        operands: [Operand<'a, T>; 3],
        room: View<'a, u8>,
        workspace: &mut Workspace,
    ) -> Result<[Ready<'a, T>; 3]> {
        let mut prepare = |index: usize| {
            let ready = match (&self.0[index], operands[index]) {
                (Some(route), operand) => route.run(stream, operand, room, workspace),
                (None, Operand::Floats(floats)) => Ok(Ready { floats, codes: None }),
                (None, Operand::Quantized(_)) => {
                    let reason = "is quantized, but the descriptor gives it no strategy".into();
                    Err(Error::Operand { op: OP, operand: NAMES[index], reason })
                }
            };
            ready.map_err(about(NAMES[index]))
        };
        Ok([prepare(0)?, prepare(1)?, prepare(2)?])
    }
}

impl Route {
    fn run<'a, T: Element>(
        &self,
        stream: &Stream,
        operand: Operand<'a, T>,
        room: View<'a, u8>,
        workspace: &mut Workspace,
    ) -> Result<Ready<'a, T>> {
        let QuantizeTensor { shape, dtype, .. } = *self.quantize.descriptor();
        let codes = match operand {
            Operand::Quantized(tensor) => tensor.views_as(shape, OP, Role::Input.name())?,
            Operand::Floats(floats) => {
                let mut codes = PartViews([None; 4]);
                for (view, slot) in codes.0.iter_mut().zip(self.parts).filter(|(_, slot)| slot.bytes > 0) {
                    *view = Some(slot.of(room)?);
                }
                self.quantize.convert(stream, (Role::Input, dtype), floats, codes, workspace)?;
                codes
            }
        };
        let Some((dequantize, slot)) = &self.dequantize else {
            return Ok(Ready { floats: room.slice(0..0)?.cast(), codes: Some(codes) });
        };
        let floats = slot.of(room)?.cast();
        dequantize.convert(stream, (Role::Output, dtype), floats, codes, workspace)?;
        Ok(Ready { floats, codes: None })
    }
}

/// Makes an error of one step name the operand that the caller gave.
fn about(name: &'static str) -> impl Fn(Error) -> Error {
    let rename = move |operand| if operand == Role::Input.name() { name } else { operand };
    move |error| match error {
        Error::Descriptor { reason, .. } => Error::Descriptor { op: OP, reason: format!("the {name}: {reason}") },
        Error::Length { operand, expected, actual, .. } => {
            Error::Length { op: OP, operand: rename(operand), expected, actual }
        }
        Error::Operand { operand, reason, .. } => Error::Operand { op: OP, operand: rename(operand), reason },
        other => other,
    }
}
