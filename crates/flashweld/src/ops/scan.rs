use flashweld_core::{
    op::{Op, SCAN_OUTPUTS},
    operand::Role,
};

use crate::{Device, Plan, Result, Stream, View, ViewMut};

/// Reads memory as fast as the device can. Its rate is the limit that the benchmarks compare with.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let input = Buffer::from_slice(&device, &Vec::from_iter(1..=2 * Scan::OUTPUTS as u32))?;
/// let mut output = Buffer::zeros(&device, Scan::OUTPUTS)?;
///
/// Scan { words: input.len() }.plan(&device)?.run(&stream, input.view(), output.view_mut())?;
/// let xor = |words: Vec<u32>| words.into_iter().fold(0, |so_far, word| so_far ^ word);
/// assert_eq!(xor(stream.to_vec(output.view())?), xor(stream.to_vec(input.view())?));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scan {
    /// The length of the input, a multiple of [`Scan::OUTPUTS`].
    pub words: usize,
}

impl Scan {
    /// The length of the output.
    pub const OUTPUTS: usize = SCAN_OUTPUTS;

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Scan { words: self.words })
    }
}

impl Plan<Scan> {
    /// Writes words whose XOR is the XOR of the input, which proves that all of it was read.
    pub fn run(&self, stream: &Stream, input: View<'_, u32>, output: ViewMut<'_, u32>) -> Result<()> {
        self.bind().add(Role::Input, input)?.add(Role::Output, output.as_view())?.run(stream)
    }
}
