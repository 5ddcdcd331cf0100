//! Shows that each kind of matrix instruction can be fed from the packed weight layout: one tile of 64 Q4_0 rows by
//! 256 columns, times 16 tokens, against an f64 product.
//!
//! `cargo run --release -p flashweld-gpu --example matrix_tiles -- mma|wgmma|cooperative [SIZE]`
//!
//! `SIZE` is the side of a cooperative matrix: 16 on NVIDIA, 8 on lavapipe.
#![allow(missing_docs, reason = "`#[cube]` generates public items that it does not document")]

use std::{error::Error, sync::Arc};

use cubecl::prelude::*;
use flashweld_core::{
    Matrix, MatrixShape, RowOrder, WeightType,
    attention::Dtype,
    backend::{Backend, Call, DeviceKind, Kernel},
    operand::{Operands, Role, Span},
    pack,
};
use flashweld_gpu::{
    cuda::Cuda,
    kernels::{
        F4, Program, U2, U4,
        collective::{filled, pack_halves, unit, vector2, vector4},
        operands::{operand, read},
        ptx::{
            self,
            warpgroup::{self, Registers},
        },
        weights::{Fragment, chunk_start},
    },
    portable::Portable,
    schedule::{Launch, Schedule},
};
use half::f16;

const ROWS: usize = 64;
const COLUMNS: usize = 256;
const TOKENS: usize = 16;
const SHAPE: MatrixShape = MatrixShape::new(WeightType::Q4_0, ROWS, COLUMNS);
const SUMS: Registers = Registers::new("sums", 8);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Tile {
    Mma,
    Wgmma,
    Cooperative(usize),
}

impl Program for Tile {
    fn name(&self) -> &'static str {
        "matrix_tile"
    }

    fn units(&self) -> usize {
        128
    }

    fn expand(&self, scope: &Scope) {
        match *self {
            Self::Cooperative(size) => cooperative::expand(scope, size),
            tile => from_registers::expand(scope, tile == Self::Wgmma),
        }
    }
}

#[cube]
fn load(tile: usize, group: usize, quad: usize) -> Fragment {
    let packed = operand::<U4>(comptime![Role::Matrix(0)]);
    Fragment::load(&packed, chunk_start(tile, 0usize, SHAPE), 8usize, 4 * group + quad, comptime![SHAPE.layout()])
}

/// The activations that meet a lane's weights at a step. The order of columns within a product is free, so a lane
/// keeps to whole groups of the weights, and the activations follow it.
#[cube]
fn activations(#[comptime] step: usize, #[comptime] eight_tokens: usize) -> U2 {
    let (token, group) = (8 * eight_tokens + unit() % 32 / 4, comptime![step / 8 * 4] + unit() % 4);
    let four = read::<F4>(Role::Input, (token * COLUMNS + 32 * group) / 4 + comptime![step % 8]);
    vector2::<u32>(
        pack_halves(four.extract(0usize), four.extract(1usize)),
        pack_halves(four.extract(2usize), four.extract(3usize)),
    )
}

/// A warp takes a tile. Lane `4 * g + t` decodes rows `2g` and `2g + 1` of groups `t` and `t + 4`, with no shuffle.
#[cube]
fn from_registers(#[comptime] wgmma: bool) {
    let (tile, g, t) = (unit() / 32, unit() % 32 / 4, unit() % 4);
    let mut staged = Shared::<[u32]>::new_aligned_slice(comptime![COLUMNS * TOKENS / 2], 128usize);
    if wgmma {
        warpgroup::declare(SUMS);
        #[unroll]
        for block in 0..32usize {
            let words = activations(comptime![block / 2], comptime![block % 2]);
            if tile == 0 {
                staged[64 * block + unit()] = words.extract(0usize);
                staged[64 * block + 32 + unit()] = words.extract(1usize);
            }
        }
        ptx::publish_shared();
        sync_cube();
    }
    let mut sums = filled::<F4>(F4::new(0.0f32), 2usize);
    #[unroll]
    for step in 0..16usize {
        let fragment = load(tile, comptime![step / 8 * 4] + t, g / 2);
        let (upper, lower) = (fragment.row(g % 2 * 2), fragment.row(g % 2 * 2 + 1));
        let (c0, c1, c2, c3) = comptime![(step % 8 * 4, step % 8 * 4 + 1, step % 8 * 4 + 2, step % 8 * 4 + 3)];
        let a = vector4::<u32>(
            pack_halves(upper.weight(c0), upper.weight(c1)),
            pack_halves(lower.weight(c0), lower.weight(c1)),
            pack_halves(upper.weight(c2), upper.weight(c3)),
            pack_halves(lower.weight(c2), lower.weight(c3)),
        );
        if wgmma {
            let b = warpgroup::plain_tile(
                ptx::shared_address::<u32>(&staged) + comptime![512 * step as u32],
                128usize,
                256usize,
            );
            warpgroup::fence();
            warpgroup::multiply(SUMS, a, b, comptime![step > 0], false, Dtype::F16);
            warpgroup::commit();
            warpgroup::wait(0usize);
        } else {
            #[unroll]
            for half in 0..2usize {
                sums[half] = ptx::mma(a, activations(step, half), sums[half], Dtype::F16);
            }
        }
    }
    let mut output = operand::<f32>(Role::Output);
    #[unroll]
    for index in 0..8usize {
        let sum =
            if wgmma { warpgroup::get(SUMS, index) } else { sums[comptime![index / 4]].extract(comptime![index % 4]) };
        let token = comptime![index / 4 * 8 + index % 2] + 2 * t;
        output[token * ROWS + 16 * tile + 2 * g + comptime![index % 4 / 2]] = sum;
    }
}

/// Cooperative matrices hide who holds what, so the decoded weights pass through shared memory, 64 columns at a time.
#[cube]
fn cooperative(#[comptime] size: usize) {
    let mut weights = Shared::<[f16]>::new_aligned_slice(comptime![ROWS * 64], 32usize);
    let mut inputs = Shared::<[f16]>::new_aligned_slice(comptime![TOKENS * COLUMNS], 32usize);
    let mut output = operand::<f32>(Role::Output);
    for index in range_stepped(unit(), comptime![TOKENS * COLUMNS], 128usize) {
        inputs[index] = f16::cast_from(read::<f32>(Role::Input, index));
    }
    for first_row in range_stepped(0usize, ROWS, size) {
        for first_token in range_stepped(0usize, TOKENS, size) {
            let sums = cmma::Matrix::<f32>::from_value(
                cmma::MatrixIdent::Accumulator,
                size,
                size,
                size,
                cmma::MatrixLayout::Undefined,
                0.0,
            );
            for part in 0..4usize {
                sync_cube();
                let row = unit() / 2;
                let group = load(row / 16, 2 * part + unit() % 2, row % 16 / 4).row(row % 4);
                #[unroll]
                for column in 0..32usize {
                    weights[32 * unit() + column] = f16::cast_from(group.weight(column));
                }
                sync_cube();
                for column in range_stepped(0usize, 64usize, size) {
                    let (a_start, b_start) = (64 * first_row + column, COLUMNS * first_token + 64 * part + column);
                    let a = cmma::Matrix::<f16>::from_slice(
                        cmma::MatrixIdent::A,
                        size,
                        size,
                        size,
                        cmma::MatrixLayout::RowMajor,
                        &weights[a_start..weights.len()],
                        64,
                    );
                    let b = cmma::Matrix::<f16>::from_slice(
                        cmma::MatrixIdent::B,
                        size,
                        size,
                        size,
                        cmma::MatrixLayout::ColMajor,
                        &inputs[b_start..inputs.len()],
                        COLUMNS as u32,
                    );
                    cmma::execute(&a, &b, &sums, &sums);
                }
            }
            if PLANE_POS == 0 {
                let start = ROWS * first_token + first_row;
                cmma::store(
                    &mut output[start..comptime![ROWS * TOKENS]],
                    &sums,
                    ROWS as u32,
                    cmma::MatrixLayout::ColMajor,
                );
            }
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let tile = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["mma"] => Tile::Mma,
        ["wgmma"] => Tile::Wgmma,
        ["cooperative", size] => Tile::Cooperative(size.parse()?),
        _ => return Err("usage: matrix_tiles mma|wgmma|cooperative SIZE".into()),
    };
    let schedule = Schedule::single(Launch::new(tile, 1, TOKENS));
    let (kernel, backend): (_, Box<dyn Backend>) = if let Tile::Cooperative(_) = tile {
        let device = Portable::open(DeviceKind::Vulkan)?;
        (device.compile(schedule)?, Box::new(device))
    } else {
        let device = Cuda::open(0)?;
        (device.compile(schedule)?, Box::new(device))
    };
    let error = worst_error(&*backend, kernel)?;
    println!("{tile:?} on {}: the worst error is {error:e}", backend.info());
    if error == 0.0 { Ok(()) } else { Err("the product is wrong".into()) }
}

/// Every value has few bits, so the right result is exact.
fn worst_error(backend: &dyn Backend, kernel: Arc<dyn Kernel>) -> flashweld_core::Result<f64> {
    let scramble = |index: usize| flashweld_core::sampling::mix(index as u32);
    let scale = |block: usize| f16::from_f32((scramble(block) % 7 + 1) as f32 / 16.0);
    let codes = |block: usize| -> [u8; 16] { std::array::from_fn(|byte| (scramble(16 * block + byte) >> 8) as u8) };
    let file: Vec<u8> =
        (0..ROWS * COLUMNS / 32).flat_map(|block| scale(block).to_le_bytes().into_iter().chain(codes(block))).collect();
    let weight =
        |at: usize| scale(at / 32).to_f64() * (f64::from(codes(at / 32)[at % 16] >> (at % 32 / 16 * 4) & 15) - 8.0);
    let input: Vec<f32> = (0..TOKENS * COLUMNS).map(|index| (scramble(index) >> 27) as f32 - 16.0).collect();

    let matrix = Matrix::new(SHAPE, &file)?;
    let mut operands = Operands::default();
    let mut upload = |role, bytes, fill: &mut dyn FnMut(&mut [u8])| {
        backend.upload(bytes, fill).map(|memory| operands.set(role, Span { memory, offset: 0, bytes }))
    };
    upload(Role::Matrix(0), SHAPE.packed_bytes(), &mut |bytes| pack(matrix, RowOrder::Natural, bytes))?;
    upload(Role::Input, 4 * input.len(), &mut |bytes| bytes.copy_from_slice(bytemuck::cast_slice(&input)))?;
    upload(Role::Output, 4 * TOKENS * ROWS, &mut |bytes| bytes.fill(0x7F))?;
    let (queue, call) = (backend.queue()?, Call { kernel, operands });
    let mut output = vec![0f32; TOKENS * ROWS];
    // SAFETY: the operands are this device's, apart, and of the sizes that the kernels index.
    unsafe {
        queue.run(std::slice::from_ref(&call))?;
        queue.read(&call.operands[Role::Output], bytemuck::cast_slice_mut(&mut output))?;
    }
    let errors = output.iter().enumerate().map(|(at, &got)| {
        let terms = (0..COLUMNS)
            .map(|column| weight(at % ROWS * COLUMNS + column) * f64::from(input[at / ROWS * COLUMNS + column]));
        (f64::from(got) - terms.sum::<f64>()).abs()
    });
    Ok(errors.max_by(f64::total_cmp).unwrap_or(f64::NAN))
}
