//! Matrices that are larger than a buffer may be, as a model's embedding and output can be. Each *piece* is a run of whole
//! tiles in a buffer of its own, and gets launches of its own.

use std::ops::Range;

use flashweld_core::{
    MatrixShape, Result,
    layout::TILE_ROWS,
    op::{Epilogue, Projection},
    operand::Role,
    require,
};

use super::{Launch, Schedule, project};
use crate::{
    Target,
    kernels::{
        copy::{self, CopyRows},
        rows::Embed,
    },
};

/// The bytes of each piece but the last.
pub fn piece_bytes(matrix: MatrixShape, target: Target) -> usize {
    let tile = matrix.layout().tile_bytes(matrix.columns);
    (target.buffer_bytes / tile).clamp(1, matrix.tiles()) * tile
}

/// Each piece's first row, shape and bytes.
fn pieces(matrix: MatrixShape, target: Target) -> impl Iterator<Item = (usize, MatrixShape, Range<usize>)> {
    let bytes = piece_bytes(matrix, target);
    let rows = bytes / matrix.layout().tile_bytes(matrix.columns) * TILE_ROWS;
    (0..matrix.rows.div_ceil(rows)).map(move |index| {
        let shape = MatrixShape { rows: rows.min(matrix.rows - index * rows), ..matrix };
        (index * rows, shape, index * bytes..index * bytes + shape.packed_bytes())
    })
}

pub(super) fn embed(matrix: MatrixShape, tokens: usize, target: Target) -> Schedule {
    let mut launches = pieces(matrix, target).map(|(first_row, matrix, bytes)| {
        let groups = matrix.layout().groups(matrix.columns);
        Launch { piece: Some(bytes), ..Launch::plain(Embed { matrix, first_row, target }, groups, tokens) }
    });
    let mut schedule = Schedule::single(launches.next().expect("a matrix has a row"));
    schedule.launches.extend(launches);
    schedule
}

/// Each piece's products go through the workspace to their columns of the output.
pub(super) fn project(projection: &Projection, target: Target) -> Result<Schedule> {
    let (tokens, matrix, limit) = (projection.tokens, projection.matrices[0], target.buffer_bytes);
    require!(
        "projection",
        projection.matrices.len() == 1 && piece_bytes(matrix, target) <= limit,
        "a fused matrix, or 16 rows of any, must fit one buffer, and this GPU's hold {limit} bytes"
    );
    let plan = |(first_row, shape, bytes): (usize, MatrixShape, Range<usize>)| {
        let own = Projection { matrices: vec![shape], epilogue: Epilogue::Store, ..projection.clone() };
        Ok((first_row, shape.rows, bytes, project::schedule(&own, target)?))
    };
    let planned = pieces(matrix, target).map(plan).collect::<Result<Vec<_>>>()?;
    let (_, most_rows, _, first) = &planned[0];
    let mut schedule = Schedule {
        scratch_bytes: planned.iter().map(|(.., own)| own.scratch_bytes).fold(0, usize::max),
        rounding: first.rounding,
        description: format!("{} pieces that each fit a buffer: {}", planned.len(), first.description),
        ..Schedule::default()
    };
    let products = schedule.reserve(tokens * most_rows * size_of::<f32>());
    for (first_row, rows, bytes, own) in planned {
        let launches = own.launches.into_iter().map(|launch| Launch { piece: Some(bytes.clone()), ..launch });
        schedule.launches.extend(launches.map(|launch| launch.redirect(&[(Role::Output, products)])));
        let place = copy_rows(CopyRows { add: projection.epilogue == Epilogue::Add, target }, tokens, rows);
        let place = place.with(copy::TARGET_START, first_row as u32).with(copy::STRIDE, matrix.rows as u32);
        schedule.launches.push(place.redirect(&[(Role::Input, products)]));
    }
    Ok(schedule)
}

/// A launch that copies `rows` of `width` words.
pub fn copy_rows(program: CopyRows, rows: usize, width: usize) -> Launch {
    Launch::new(program, (rows * width).div_ceil(copy::CUBE_WORDS), rows * width).with(copy::WIDTH, width as u32)
}
