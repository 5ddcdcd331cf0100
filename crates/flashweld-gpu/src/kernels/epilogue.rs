//! What becomes of a projection's products. A unit finishes a *pair*: a gate row with its up row, or two adjacent
//! packed rows of one matrix, which is what RoPE rotates together.
//!
//! The epilogue's own reads are started in two steps, long before the products exist, so that none is waited for.

use cubecl::prelude::*;
use flashweld_core::{
    RopePairing,
    kv::{KvFormat, Side},
    op::{Activation, Epilogue, GELU_CUBIC, GELU_SLOPE, PAGE_TOKENS, QkvEpilogue},
    operand::{POOLS, Role},
};

use super::{
    F2,
    cast::{element_count, store_element},
    collective::vector2,
    operands::{Setting, operand, read, setting, token_count},
};

/// An epilogue, and the rows of its first matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ending {
    pub epilogue: Epilogue,
    pub rows: usize,
}

impl Ending {
    /// The tokens of a sequence are a setting, so that a prompt's length never causes a compile.
    pub fn new(mut epilogue: Epilogue, rows: usize) -> Self {
        if let Epilogue::Qkv(qkv) = &mut epilogue {
            qkv.sequence_tokens = qkv.sequence_tokens.min(2);
            qkv.cache = qkv.cache.map(KvFormat::exact);
        }
        Self { epilogue, rows }
    }

    pub fn gate(&self) -> Option<Activation> {
        if let Epilogue::Gate(activation) = self.epilogue { Some(activation) } else { None }
    }

    pub fn qkv(&self) -> Option<QkvEpilogue> {
        if let Epilogue::Qkv(qkv) = self.epilogue { Some(qkv) } else { None }
    }

    /// The rows of K, and of V.
    pub fn kv_rows(&self) -> usize {
        self.qkv().map_or(self.rows, |qkv| qkv.heads.widths()[1])
    }

    /// Whether every pair is two adjacent outputs, the first at an even index, which one access can take.
    fn pairs_adjoin(&self) -> bool {
        let halves = |qkv: QkvEpilogue| qkv.rope.is_some_and(|rope| rope.pairing == RopePairing::Halves);
        self.rows % 2 == 0 && !self.qkv().is_some_and(halves)
    }

    /// The pairs of one token.
    pub fn pairs(&self) -> usize {
        match self.epilogue {
            Epilogue::Gate(_) => self.rows,
            Epilogue::Qkv(_) => self.rows / 2 + self.kv_rows(),
            Epilogue::Store | Epilogue::Add => self.rows.div_ceil(2),
        }
    }
}

/// A pair, with what has been read for it.
#[derive(CubeType)]
pub struct Pair {
    /// Whether the pair exists. One that does not writes nothing.
    pub live: bool,
    token: usize,
    matrix: usize,
    /// The two rows, in the file's order.
    pub first: usize,
    pub second: usize,
    first_addend: f32,
    second_addend: f32,
    position: u32,
    /// RoPE's frequency, or 0 for a pair that is not rotated.
    turns: u32,
    #[cube(comptime)]
    ending: Ending,
}

#[cube]
impl Pair {
    /// Starts the reads for the pair at packed row `row` of a matrix.
    pub fn begin(wanted: bool, token: usize, matrix: usize, row: usize, #[comptime] ending: Ending) -> Pair {
        let live =
            wanted && token < token_count() && row < select(matrix == 0, ending.rows, comptime![ending.kv_rows()]);
        let mut first = row;
        let mut second = row + comptime![ending.gate().is_none() as usize];
        let mut first_addend = 0.0f32;
        let mut second_addend = 0.0f32;
        let mut position = 0u32;
        let mut turns = 0u32;
        if comptime![ending.epilogue == Epilogue::Add] {
            if live {
                if comptime![ending.pairs_adjoin()] {
                    let both = read::<F2>(Role::Output, (token * ending.rows + first) / 2);
                    first_addend = both.extract(0usize);
                    second_addend = both.extract(1usize);
                } else {
                    let output = operand::<f32>(Role::Output);
                    first_addend = output[token * ending.rows + first];
                    second_addend = output[token * ending.rows + min(second, comptime![ending.rows - 1])];
                }
            }
        } else if comptime![ending.qkv().is_some()] {
            let qkv = comptime![ending.qkv().unwrap()];
            // These read with no branch, so that pairs of one token or of one row share their loads.
            if comptime![qkv.cache.is_some() || qkv.rope.is_some()] {
                position = read::<u32>(Role::Positions, min(token, token_count() - 1));
            }
            if comptime![qkv.rope.is_some()] {
                let rope = comptime![qkv.rope.unwrap()];
                let (within, half) = (row % qkv.heads.dim, comptime![rope.rotary_dim / 2]);
                let rotated = (matrix < 2) & (within < rope.rotary_dim);
                turns = select(rotated, read::<u32>(Role::Turns, min(within / 2, comptime![half - 1])), 0u32);
                if comptime![rope.pairing == RopePairing::Halves] {
                    first = select(rotated, row - within / 2, first);
                    second = select(rotated, first + half, second);
                }
            }
            if comptime![qkv.bias] {
                let start = select(matrix == 0, 0, ending.rows + (matrix - 1) * comptime![ending.kv_rows()]);
                let last = comptime![ending.rows + 2 * ending.kv_rows() - 1];
                first_addend = read::<f32>(Role::Bias, min(start + first, last));
                second_addend = read::<f32>(Role::Bias, min(start + second, last));
            }
        }
        Pair { live, token, matrix, first, second, first_addend, second_addend, position, turns, ending }
    }

    /// Starts the read that depends on the position.
    pub fn find_page(&self) -> u32 {
        let mut page = u32::MAX.runtime();
        if comptime![self.ending.qkv().is_some_and(|qkv| qkv.cache.is_some())] {
            let table = operand::<u32>(Role::PageTable);
            let mut sequence = self.token;
            let mut sequences = token_count();
            if comptime![self.ending.qkv().unwrap().sequence_tokens > 1] {
                sequence /= setting(Setting::SequenceTokens) as usize;
                sequences /= setting(Setting::SequenceTokens) as usize;
            }
            let width = table.len() / sequences;
            let entry = self.position as usize / PAGE_TOKENS;
            let found = table[min(sequence * width + entry, table.len() - 1)];
            page = select(self.live & (self.matrix != 0) & (entry < width), found, page);
        }
        page
    }

    /// [`Pair::write`]s the [`Pair::results`].
    pub fn finish(&self, first_product: f32, second_product: f32, page: u32) {
        self.write(self.results(first_product, second_product), page);
    }

    /// It has no branch, so that the arithmetic of several pairs can overlap. A gate has only the first result.
    pub fn results(&self, first_product: f32, second_product: f32) -> F2 {
        let ending = comptime![self.ending];
        let (first, second) = (first_product + self.first_addend, second_product + self.second_addend);
        if comptime![ending.gate().is_some()] {
            F2::new(activate(first_product, comptime![ending.gate().unwrap()]) * second_product)
        } else if comptime![ending.qkv().is_some_and(|qkv| qkv.rope.is_some())] {
            let (sine, cosine) = sine_and_cosine(self.position * self.turns);
            let rotated = vector2::<f32>(first * cosine - second * sine, first * sine + second * cosine);
            select(self.turns != 0, rotated, vector2::<f32>(first, second))
        } else {
            vector2::<f32>(first, second)
        }
    }

    /// Writes results, given the page that [`Pair::find_page`] found.
    pub fn write(&self, results: F2, page: u32) {
        let (ending, first, second) = (comptime![self.ending], results.extract(0usize), results.extract(1usize));
        if self.live {
            if comptime![ending.gate().is_some()] {
                let mut output = operand::<f32>(Role::Output);
                output[self.token * ending.rows + self.first] = first;
            } else if comptime![ending.qkv().is_some()] {
                let qkv = comptime![ending.qkv().unwrap()];
                if self.matrix == 0 {
                    self.store(Role::Output, first, second, ending.rows);
                } else if self.matrix == 1 {
                    self.store_kv(Side::Keys, first, second, page, qkv);
                } else {
                    self.store_kv(Side::Values, first, second, page, qkv);
                }
            } else {
                self.store(Role::Output, first, second, ending.rows);
            }
        }
    }

    fn store(&self, #[comptime] role: Role, first: f32, second: f32, #[comptime] rows: usize) {
        if comptime![self.ending.pairs_adjoin()] {
            let mut output = operand::<F2>(role);
            output[(self.token * rows + self.first) / 2] = vector2::<f32>(first, second);
        } else {
            let mut output = operand::<f32>(role);
            output[self.token * rows + self.first] = first;
            if self.second < rows {
                output[self.token * rows + self.second] = second;
            }
        }
    }

    fn store_kv(&self, #[comptime] side: Side, first: f32, second: f32, page: u32, #[comptime] qkv: QkvEpilogue) {
        if comptime![qkv.cache.is_some()] {
            let (role, dtype) = comptime![(POOLS[0][side as usize], qkv.cache.unwrap().code(side).dtype())];
            if (page as usize) < element_count(role, dtype) / comptime![qkv.heads.page_elements()] {
                let dim = comptime![qkv.heads.dim];
                let slot = (page as usize * qkv.heads.kv + self.first / dim) * PAGE_TOKENS
                    + self.position as usize % PAGE_TOKENS;
                store_element(role, slot * dim + self.first % dim, first, dtype);
                store_element(role, slot * dim + self.second % dim, second, dtype);
            }
        } else {
            self.store(comptime![POOLS[0][side as usize]], first, second, comptime![self.ending.kv_rows()]);
        }
    }
}

/// Of an angle in 2⁻³² turns. Shaders' own functions promise only 11 bits, and CUDA's carry a slow path for large
/// angles, so this takes the nearest quarter turn away exactly, and sums Taylor series on the rest.
#[cube]
fn sine_and_cosine(turns: u32) -> (f32, f32) {
    let quarter = (turns + 0x2000_0000u32) >> 30;
    let x =
        f32::cast_from(i32::reinterpret(turns - (quarter << 30))) * comptime![std::f32::consts::TAU / 4_294_967_296.0];
    let mut sine = 1.0f32;
    let mut cosine = 1.0f32;
    #[unroll]
    for step in 0..4usize {
        let n = comptime![(8 - 2 * step) as f32];
        sine = fma(x * x * comptime![-1.0 / (n * (n + 1.0))], sine, 1.0f32);
        cosine = fma(x * x * comptime![-1.0 / (n * (n - 1.0))], cosine, 1.0f32);
    }
    let sign = select(quarter >= 2, -1.0f32, 1.0f32);
    (sign * select(quarter % 2 == 0, x * sine, cosine), sign * select(quarter % 2 == 0, cosine, -x * sine))
}

#[cube]
fn activate(x: f32, #[comptime] activation: Activation) -> f32 {
    let argument =
        if comptime![activation == Activation::Gelu] { GELU_SLOPE * (x + GELU_CUBIC * x * x * x) } else { x };
    // The exponent is never positive, so nothing overflows.
    let small = (-argument.abs()).exp();
    x * select(argument < 0.0, small, 1.0f32) / (1.0 + small)
}
