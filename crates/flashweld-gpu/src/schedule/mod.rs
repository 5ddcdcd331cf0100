//! Turns an op into launches: which kernels, in what shape, on how many cubes. Both runtimes follow its result.

mod attention;
mod cooperative;
mod decode_attention;
pub mod pieces;
mod project;
mod streaming;
mod tiled;

use std::{ops::Range, sync::Arc};

use flashweld_core::{
    Result,
    attention::Dtype,
    op::{Epilogue, Op, Rounding, SCAN_OUTPUTS},
    operand::{Operands, Role, Span},
};

pub use self::project::matmul_kernels;
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS, Program,
        activations::{Quantize, RmsNorm},
        cast::{self, Convert},
        copy::Clear,
        epilogue::Ending,
        finish::{Finish, NormHeads},
        operands::{SETTINGS, Setting},
        sample::Sample,
        scan::Scan,
        turbo::{
            recode::Recode,
            rotation::{Spread, Transform},
        },
    },
};

/// Parts of the scratch memory start at multiples of this, which every device can bind.
const SCRATCH_ALIGNMENT: usize = 256;

/// The launches of one op, in order.
#[derive(Default)]
pub struct Schedule {
    /// The launches.
    pub launches: Vec<Launch>,
    /// The kernels that other lengths would use. They are compiled now, so that a new length never waits for one.
    pub spares: Vec<Arc<dyn Program>>,
    /// The scratch memory that they use.
    pub scratch_bytes: usize,
    /// What a projection rounds.
    pub rounding: Option<Rounding>,
    /// What was chosen, and why.
    pub description: String,
}

/// One launch of a kernel.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub program: Arc<dyn Program>,
    /// The value of each [`Setting`].
    pub settings: [u32; SETTINGS],
    /// The tensors that it copies boxes of.
    pub tensor_maps: Vec<TensorMap>,
    /// Operands that the kernel finds in the scratch memory, not among the call's.
    redirected: Vec<(Role, Scratch)>,
    /// Those that the call has under another role.
    aliases: Vec<(Role, Role)>,
    /// The bytes that it sees of a matrix that is in several buffers.
    piece: Option<Range<usize>>,
}

/// An operand of 16-bit elements as a tensor of four dimensions, the innermost first.
#[derive(Debug, Clone, Copy)]
pub struct TensorMap {
    /// The operand.
    pub role: Role,
    /// The size of each dimension.
    pub sizes: [u64; 4],
    /// The stride of each but the first.
    pub stride_bytes: [u64; 3],
    /// The sizes of what one copy takes.
    pub box_sizes: [u32; 4],
}

/// A range of the scratch memory.
#[derive(Clone, Copy)]
struct Scratch {
    offset: usize,
    bytes: usize,
}

impl Launch {
    /// A launch of `cubes` cubes for `tokens` tokens.
    pub fn new(program: impl Program, cubes: usize, tokens: usize) -> Self {
        let launch = Self {
            program: Arc::new(program),
            settings: [0; SETTINGS],
            tensor_maps: Vec::new(),
            redirected: Vec::new(),
            aliases: Vec::new(),
            piece: None,
        };
        launch.with(Setting::Cubes, cubes as u32).with(Setting::Tokens, tokens as u32)
    }

    /// A launch with a unit for each of a token's `items`.
    fn plain(program: impl Program, items: usize, tokens: usize) -> Self {
        Self::new(program, tokens * items.div_ceil(PLAIN_UNITS), tokens)
    }

    pub(crate) fn with(mut self, setting: Setting, bits: u32) -> Self {
        self.settings[setting.index()] = bits;
        self
    }

    /// Sets what an [`Ending`] leaves to run time.
    fn ending_with(self, epilogue: Epilogue) -> Self {
        match epilogue {
            Epilogue::Qkv(qkv) => self.with(Setting::SequenceTokens, qkv.sequence_tokens as u32),
            _ => self,
        }
    }

    fn redirect(mut self, redirected: &[(Role, Scratch)]) -> Self {
        self.redirected.extend_from_slice(redirected);
        self
    }

    /// The size of the grid.
    pub fn cubes(&self) -> u32 {
        self.settings[Setting::Cubes.index()]
    }

    /// The memory that plays `role` in this launch of a call.
    pub fn span(&self, role: Role, operands: &Operands) -> Span {
        if let (Role::Matrix(0), Some(bytes)) = (role, &self.piece) {
            return operands[role].part(bytes.start, bytes.len());
        }
        match self.redirected.iter().find(|(redirected, _)| *redirected == role) {
            Some((_, scratch)) => operands[Role::Scratch].part(scratch.offset, scratch.bytes),
            None => {
                operands[self.aliases.iter().find(|(alias, _)| *alias == role).map_or(role, |&(_, own)| own)].clone()
            }
        }
    }
}

impl Schedule {
    /// Schedules a valid op.
    pub fn of(op: &Op, target: Target) -> Result<Self> {
        let tokens = op.tokens();
        Ok(match *op {
            Op::Project(ref projection) => project::schedule(projection, target)?,
            Op::Attend { heads, scale, options, .. } => {
                decode_attention::schedule(heads, tokens, scale, options, target)
            }
            Op::Recode { jobs, heads, format, recoding } => {
                Self::single(Launch::new(Recode { heads, format, recoding, target }, 2 * jobs * heads.kv, jobs))
            }
            Op::Transform { rows, dim, inverse } => {
                let spread = Spread::new(dim, target);
                Self::single(Launch::new(
                    Transform { spread, inverse, target },
                    rows.div_ceil(PLAIN_UNITS / spread.lanes),
                    rows,
                ))
            }
            Op::Finish { ref rows, epilogue, head_norm: Some(epsilon), .. } => {
                let program = NormHeads { ending: Ending::new(epilogue, rows[0]), target };
                let launch = Launch::plain(program, program.items(), tokens).ending_with(epilogue);
                Self::single(launch.with(Setting::Real, epsilon.to_bits()))
            }
            Op::Finish { ref rows, epilogue, .. } => {
                let ending = Ending::new(epilogue, rows[0]);
                Self::single(Launch::plain(Finish { ending, target }, ending.pairs(), tokens).ending_with(epilogue))
            }
            Op::Quantize { width, .. } => Self::single(quantize(width, tokens, target)),
            Op::RmsNorm { width, epsilon, residual, .. } => {
                Self::single(rms_norm(RmsNorm { width, residual, target }, tokens, epsilon))
            }
            Op::Cast { elements, from, to } => {
                let cubes = elements.div_ceil(cast::UNIT_ELEMENTS * PLAIN_UNITS);
                Self::single(Launch::new(Convert { from, to, target }, cubes, elements))
            }
            Op::Embed { matrix, .. } => pieces::embed(matrix, tokens, target),
            Op::Sample { vocabulary, sampling, .. } => Self::single(
                Launch::new(Sample { vocabulary, greedy: sampling.temperature == 0.0, target }, tokens, tokens)
                    .with(Setting::Real, sampling.temperature.to_bits())
                    .with(Setting::TopK, sampling.top_k)
                    .with(Setting::TopP, sampling.top_p.to_bits())
                    .with(Setting::LogMinP, sampling.min_p.ln().max(f32::MIN).to_bits())
                    .with(Setting::NoiseKey, sampling.key()),
            ),
            Op::Attention(ref attention) => attention::schedule(attention, target),
            Op::Backward(ref backward) => attention::backward::schedule(backward, target),
            Op::IntegerAttention(ref integer) => attention::quantized::attend(integer, target)?,
            Op::QuantizeTensor { shape, dtype, strides, inverse } => {
                attention::quantized::convert(shape, dtype, strides, inverse, target)
            }
            Op::Merge { dtype, rows, dim } => attention::merge(dtype, rows, dim, target),
            Op::Scan { .. } => Self::single(Launch::new(Scan { target }, SCAN_OUTPUTS, tokens)),
        })
    }

    /// The schedule of an op that has only one kernel.
    pub fn single(launch: Launch) -> Self {
        let description = format!("{} on {} cubes", launch.program.name(), launch.cubes());
        Self { launches: vec![launch], description, ..Self::default() }
    }

    fn reserve(&mut self, bytes: usize) -> Scratch {
        let offset = self.scratch_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        self.scratch_bytes = offset + bytes;
        Scratch { offset, bytes }
    }
}

/// A launch that zeros an operand.
fn clear(role: Role, dtype: Dtype, elements: usize, target: Target) -> Launch {
    Launch::new(Clear { role, dtype, target }, elements.div_ceil(Clear::UNIT_ELEMENTS * PLAIN_UNITS), elements)
}

fn quantize(width: usize, tokens: usize, target: Target) -> Launch {
    let program = Quantize { width, target };
    Launch::plain(program, program.items(), tokens)
}

fn rms_norm(program: RmsNorm, tokens: usize, epsilon: f32) -> Launch {
    Launch::new(program, tokens, tokens).with(Setting::Real, epsilon.to_bits())
}
