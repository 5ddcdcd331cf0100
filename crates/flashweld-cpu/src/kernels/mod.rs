//! A routine for each op, written once over [`Simd`].

#![allow(clippy::needless_range_loop, reason = "register tiles are nested arrays, which read best with indices")]

mod activations;
mod attend;
mod attention;
mod cast;
mod chunk;
mod coded;
mod coder;
mod embed;
mod epilogue;
mod finish;
mod functions;
mod naive;
mod operands;
mod page;
mod paged;
mod project;
mod quantized;
mod recode;
mod sample;
mod scan;
mod strip;
mod tile;
mod transform;
mod weights;

use flashweld_core::{
    op::{MatmulKernel, Op, Rounding},
    operand::Operands,
};

use crate::{lookahead::Forecast, pool::Pool, simd::Simd};

/// A planned op.
pub(crate) trait Routine: Send + Sync {
    /// How it works.
    fn description(&self) -> String;

    /// The bytes of workspace that it needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// What it rounds before it multiplies.
    fn rounding(&self) -> Rounding {
        Rounding::None
    }

    /// About how many bytes of weights a run streams through.
    fn weight_bytes(&self) -> usize {
        0
    }

    /// The weights that a run on these operands would stream through, if it has any.
    fn forecast(&self, _operands: &Operands) -> Option<Forecast> {
        None
    }

    /// Does the op, without allocating.
    ///
    /// # Safety
    /// The operands meet the contract of [`flashweld_core::backend::Queue`], and nothing else uses them meanwhile.
    unsafe fn run(&self, operands: &Operands, pool: &mut Pool);
}

/// An instruction set, with its type erased.
pub(crate) trait Planner: Send + Sync {
    /// The routine of a valid op, for a pool of `threads`.
    fn plan(&self, op: &Op, threads: usize) -> Box<dyn Routine>;
}

impl<S: Simd> Planner for S {
    fn plan(&self, op: &Op, threads: usize) -> Box<dyn Routine> {
        let simd = *self;
        match *op {
            Op::Project(ref projection) if projection.kernel == MatmulKernel::Naive => {
                Box::new(naive::Naive { matrix: projection.matrices[0], tokens: projection.tokens })
            }
            Op::Project(ref projection) => Box::new(project::Project::new(simd, projection, threads)),
            Op::Finish { tokens, ref rows, epilogue, head_norm } => {
                Box::new(finish::Finish { simd, tokens, products: epilogue::Products::new(epilogue, rows), head_norm })
            }
            Op::Quantize { tokens, width } => Box::new(activations::Quantize { simd, tokens, width }),
            Op::RmsNorm { tokens, width, epsilon, residual } => {
                Box::new(activations::RmsNorm { simd, tokens, width, epsilon, residual })
            }
            Op::Cast { from, to, .. } => cast::plan(from, to),
            Op::Recode { jobs, heads, format, recoding } => {
                Box::new(recode::Recode { simd, heads, format, recoding, classes: threads.min(jobs) })
            }
            Op::Transform { dim, inverse, .. } => Box::new(transform::Transform { simd, dim, inverse }),
            Op::Attend { tokens, heads, scale, options } => {
                Box::new(attend::Attend { simd, shape: paged::Shape::new(tokens, heads, options), scale })
            }
            Op::Embed { tokens, matrix } => Box::new(embed::Embed { tokens, matrix }),
            Op::Sample { tokens, vocabulary, sampling } => {
                Box::new(sample::Sample { simd, tokens, vocabulary, sampling, slots: threads.min(tokens) })
            }
            Op::Attention(descriptor) => attention::plan(simd, descriptor, threads),
            Op::Backward(descriptor) => attention::plan_backward(simd, descriptor, threads),
            Op::IntegerAttention(ref integer) => attention::plan_integer(simd, integer, threads),
            Op::QuantizeTensor { shape, dtype, strides, inverse } => {
                quantized::plan(simd, shape, (dtype, strides), inverse)
            }
            Op::Merge { dtype, rows, dim } => attention::plan_merge(simd, dtype, rows, dim),
            Op::Scan { .. } => Box::new(scan::Scan { simd }),
        }
    }
}

/// I8MM helps only INT8 attention, so the other kernels are not compiled for it a second time.
#[cfg(target_arch = "aarch64")]
impl Planner for (crate::simd::Neon<false>, crate::simd::Neon<true>) {
    fn plan(&self, op: &Op, threads: usize) -> Box<dyn Routine> {
        match op {
            Op::IntegerAttention(integer) => attention::plan_integer(self.1, integer, threads),
            _ => self.0.plan(op, threads),
        }
    }
}

/// Calls `$function::<S, .., COUNT>` with a count from 1 to 4 as its last generic argument.
macro_rules! with_count {
    ($count:expr, $function:ident::<$($generic:tt),*>($($argument:expr),*)) => {
        match $count {
            1 => $function::<$($generic,)* 1>($($argument),*),
            2 => $function::<$($generic,)* 2>($($argument),*),
            3 => $function::<$($generic,)* 3>($($argument),*),
            _ => $function::<$($generic,)* 4>($($argument),*),
        }
    };
}
use with_count;
