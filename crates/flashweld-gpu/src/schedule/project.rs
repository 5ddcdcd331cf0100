//! Chooses among the kernels of a projection.

use flashweld_core::{
    Result,
    op::{MatmulKernel, Projection},
};

use super::{Launch, Schedule, cooperative, pieces, streaming, tiled};
use crate::{Target, kernels::rows::Naive};

/// Up to here the streaming kernel stays near the memory's limit, and it needs no launch before it.
const STREAMING_TOKENS: usize = 3;
/// From this width on, every cube takes longer to quantize three tokens for itself than that launch does.
const WIDE_COLUMNS: usize = 8192;
/// Past this it is never the fastest.
const MOST_STREAMING_TOKENS: usize = 8;

/// The kernels that are worth timing, beginning with the one that `Auto` is. There are none if there is no choice.
pub fn matmul_kernels(projection: &Projection, target: Target) -> Vec<MatmulKernel> {
    if target.cooperative.is_some() {
        return cooperative::kernels(projection, target);
    }
    let choices = tiled::choices(projection, target);
    let mut kernels: Vec<_> = choices.iter().map(|choice| MatmulKernel::Tiled(choice.tiling())).collect();
    if !kernels.is_empty() && projection.tokens <= MOST_STREAMING_TOKENS {
        let wide = projection.columns() >= WIDE_COLUMNS && projection.matrices[0].weight_type.is_quantized();
        kernels.insert(usize::from(projection.tokens + usize::from(wide) > STREAMING_TOKENS), MatmulKernel::Streaming);
    }
    kernels
}

pub(super) fn schedule(projection: &Projection, target: Target) -> Result<Schedule> {
    if projection.matrices.iter().any(|matrix| matrix.packed_bytes() > target.buffer_bytes) {
        return pieces::project(projection, target);
    }
    let kernel = match projection.kernel {
        MatmulKernel::Auto => matmul_kernels(projection, target).first().copied().unwrap_or(MatmulKernel::Streaming),
        forced => forced,
    };
    Ok(match kernel {
        MatmulKernel::Naive => {
            let matrix = projection.matrices[0];
            Schedule::single(Launch::plain(Naive { matrix, target }, matrix.rows, projection.tokens))
        }
        MatmulKernel::Tiled(tiling) if target.cooperative.is_some() => {
            cooperative::schedule(projection, tiling, target)?
        }
        MatmulKernel::Tiled(tiling) => tiled::forced(projection, tiling, target)?.schedule(projection),
        _ => streaming::schedule(projection, target),
    })
}
