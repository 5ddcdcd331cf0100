//! Attention's operands as integers: from floats and back, and the [terms](super::flash::terms) that attention needs of them.
//!
//! A *team* of adjacent lanes holds a row, as a [`Spread`] says. Rows are counted by batch, token and head.

pub mod convert;
pub mod means;
pub mod terms;

use cubecl::prelude::*;
use flashweld_core::{
    attention::{
        Dtype,
        quantized::{Granularity, Precision, Strategy},
    },
    operand::{QuantizedPart, Role},
};

use super::{
    F4, PLAIN_UNITS, U2,
    cast::load_element,
    collective::{cube_index, filled, unit},
    operands::{Setting, read, setting},
    turbo::{
        page::unpack_quad,
        rotation::{Spread, has_quad, own_quad},
    },
    weights::signed_byte,
};
use crate::Target;

/// The quads of a lane, where a row has enough: they keep several loads in flight, and share the work of finding the row.
const LANE_QUADS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Size {
    Rows,
    Tokens,
    Heads,
    /// The tokens that share a scale, and a mean. They are at most all of them.
    ScaledTokens,
    CentredTokens,
    /// The strides of the float tensor.
    BatchStride,
    TokenStride,
    HeadStride,
    /// The batch, the heads and the centred blocks of the other operand.
    OtherBatch,
    OtherHeads,
    OtherBlocks,
}

impl Size {
    pub const fn setting(self) -> Setting {
        Setting::Own(self as usize)
    }
}

#[cube]
fn size(#[comptime] which: Size) -> usize {
    setting(comptime![which.setting()]) as usize
}

/// The part of a tensor's shape that is compiled in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Form {
    /// Which of the call's quantized tensors it is.
    pub index: u8,
    pub spread: Spread,
    /// Its sizes of blocks are 0: they are settings.
    pub strategy: Strategy,
    pub target: Target,
}

/// The type of a float tensor, and whether its rows are aligned for loads of four elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Floats {
    pub dtype: Dtype,
    pub aligned: bool,
}

impl Form {
    pub fn new(index: u8, dim: usize, mut strategy: Strategy, target: Target) -> Self {
        strategy.centring = strategy.centring.map(|_| 0);
        if let Granularity::Block(tokens) = &mut strategy.granularity {
            *tokens = 0;
        }
        // Two lanes share a word of 4-bit codes.
        let lanes = ((dim / 4).next_power_of_two() / LANE_QUADS).clamp(2, target.plane);
        Self { index, spread: Spread { dim, lanes }, strategy, target }
    }

    fn role(&self, part: QuantizedPart) -> Role {
        Role::Quantized(self.index, part)
    }

    pub fn cube_rows(&self) -> usize {
        PLAIN_UNITS / self.spread.lanes
    }

    fn is_narrow(&self) -> bool {
        self.strategy.precision == Precision::Int4
    }
}

/// A row of a tensor.
#[derive(CubeType)]
struct Place {
    /// One that does not exist stands for the last, so that its team can take part in shuffles.
    exists: bool,
    row: usize,
    batch: usize,
    token: usize,
    head: usize,
}

#[cube]
fn blocks(#[comptime] each: Size) -> usize {
    (size(Size::Tokens) + size(each) - 1) / size(each)
}

#[cube]
impl Place {
    fn new(wanted: usize) -> Place {
        let row = min(wanted, size(Size::Rows) - 1);
        let token = row / size(Size::Heads);
        Place {
            exists: row == wanted,
            row,
            batch: token / size(Size::Tokens),
            token: token % size(Size::Tokens),
            head: row % size(Size::Heads),
        }
    }

    fn of_team(#[comptime] form: Form) -> Place {
        Place::new(cube_index(form.target) * comptime![form.cube_rows()] + unit() / form.spread.lanes)
    }

    /// Its number among the blocks of a size, of all batch entries and heads.
    fn block(&self, #[comptime] each: Size) -> usize {
        (self.batch * blocks(each) + self.token / size(each)) * size(Size::Heads) + self.head
    }

    fn scale_index(&self, #[comptime] form: Form) -> usize {
        if comptime![form.strategy.granularity == Granularity::Tensor] {
            0usize.runtime()
        } else if comptime![form.strategy.granularity == Granularity::Row] {
            self.row
        } else {
            self.block(Size::ScaledTokens)
        }
    }

    /// The scale and the zero point.
    fn load_scale(&self, #[comptime] form: Form) -> (f32, f32) {
        let at = self.scale_index(form);
        let zero = if form.strategy.symmetric {
            0.0f32.runtime()
        } else {
            read::<f32>(comptime![form.role(QuantizedPart::ZeroPoints)], at)
        };
        (read::<f32>(comptime![form.role(QuantizedPart::Scales)], at), zero)
    }

    fn float_start(&self) -> usize {
        self.batch * size(Size::BatchStride) + self.token * size(Size::TokenStride) + self.head * size(Size::HeadStride)
    }

    fn load_floats(&self, #[comptime] floats: Floats, #[comptime] spread: Spread) -> Array<F4> {
        let mut quads = filled::<F4>(F4::new(0.0f32), comptime![spread.lane_quads()]);
        #[unroll]
        for index in 0..comptime![spread.lane_quads()] {
            if has_quad(index, spread) {
                let at = self.float_start() + 4 * own_quad(index, spread);
                if comptime![floats.aligned && floats.dtype != Dtype::F32] {
                    let words = read::<U2>(Role::Input, at / 4);
                    quads[index] = unpack_quad(words.extract(0usize), words.extract(1usize), floats.dtype);
                } else {
                    let mut quad = F4::new(0.0f32);
                    #[unroll]
                    for element in 0..4usize {
                        quad.insert(element, load_element(Role::Input, at + element, floats.dtype));
                    }
                    quads[index] = quad;
                }
            }
        }
        quads
    }

    /// A quad's codes as signed bytes.
    fn load_codes(&self, quad: usize, #[comptime] form: Form) -> u32 {
        let (role, at) = (comptime![form.role(QuantizedPart::Codes)], self.row * comptime![form.spread.quads()] + quad);
        if comptime![form.is_narrow()] {
            let nibbles = read::<u32>(role, at / 2) >> (at % 2 * 16) as u32;
            let mut bytes = 0u32;
            #[unroll]
            for element in 0..4u32 {
                let code = i32::reinterpret(nibbles << comptime![28 - 4 * element]) >> 28;
                bytes |= (u32::reinterpret(code) & 0xFF) << comptime![8 * element];
            }
            bytes
        } else {
            read::<u32>(role, at)
        }
    }
}

#[cube]
fn code_values(bytes: u32) -> F4 {
    let mut values = F4::new(0.0f32);
    #[unroll]
    for element in 0..4usize {
        values.insert(element, f32::cast_from(signed_byte(bytes, element)));
    }
    values
}

/// A lane's part of one of the means of quantized tensor `index`.
#[cube]
fn load_mean(block: usize, #[comptime] index: u8, #[comptime] spread: Spread) -> Array<F4> {
    let mut quads = filled::<F4>(F4::new(0.0f32), comptime![spread.lane_quads()]);
    #[unroll]
    for own in 0..comptime![spread.lane_quads()] {
        if has_quad(own, spread) {
            let role = comptime![Role::Quantized(index, QuantizedPart::Means)];
            quads[own] = read::<F4>(role, block * comptime![spread.quads()] + own_quad(own, spread));
        }
    }
    quads
}

/// A lane's part of its row's mean, or zeros.
#[cube]
fn own_mean(place: &Place, #[comptime] form: Form) -> Array<F4> {
    if comptime![form.strategy.centring.is_some()] {
        load_mean(place.block(Size::CentredTokens), form.index, form.spread)
    } else {
        filled::<F4>(F4::new(0.0f32), comptime![form.spread.lane_quads()])
    }
}
