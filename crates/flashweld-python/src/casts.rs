//! Lets a plan for f32 take and give 16-bit operands, through its scratch. PyTorch's own casts cost more to launch, and
//! on the CPU their threads go on spinning beside ours.

use flashweld::{Buffer, Cast, Dtype, Stream, bf16, f16};

use crate::{
    device::Device,
    error::Result,
    plan::{input, output},
};

/// An operand that has a copy in f32.
pub struct Staged {
    pub operand: usize,
    /// Where the copy lies in the scratch, and its bytes.
    pub place: (u64, usize),
    plan: flashweld::Plan<Cast>,
}

impl Staged {
    pub fn new(device: Device, operand: usize, offset: usize, cast: Cast) -> Result<Self> {
        Ok(Self { operand, place: (offset as u64, cast.elements * size_of::<f32>()), plan: cast.plan(device.get())? })
    }

    pub fn is_input(&self) -> bool {
        self.plan.descriptor().to == Dtype::F32
    }

    /// Converts an input into its copy, or the copy into an output.
    pub fn convert(&self, stream: &Stream, mut operand: Buffer<u8>, mut copy: Buffer<u8>) -> Result<()> {
        let Cast { from, to, .. } = *self.plan.descriptor();
        Ok(match (from, to) {
            (Dtype::F16, _) => self.plan.run::<f16, f32>(stream, input(&operand), output(&mut copy)),
            (Dtype::BF16, _) => self.plan.run::<bf16, f32>(stream, input(&operand), output(&mut copy)),
            (_, Dtype::F16) => self.plan.run::<f32, f16>(stream, input(&copy), output(&mut operand)),
            _ => self.plan.run::<f32, bf16>(stream, input(&copy), output(&mut operand)),
        }?)
    }
}
