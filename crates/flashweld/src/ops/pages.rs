use flashweld_core::{op::Op, operand::Role};

use crate::{Device, Heads, KvFormat, Plan, Recoding, Result, Stream, View, ViewMut};

/// Moves whole pages of keys and values between pools, and codes or decodes them on the way.
///
/// A job is three page numbers: the source, the target, and [`crate::NO_PAGE`] unless the page is its sequence's first.
/// Then it is the coded page of the first four tokens, which [`Recoding::Encode`] writes and [`Recoding::Decode`] reads.
/// A job whose source or target is not in its pool is skipped, so [`crate::NO_PAGE`] pads the list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Recode {
    /// The length of the list of jobs.
    pub jobs: usize,
    /// The heads.
    pub heads: Heads,
    /// The format of the cache.
    pub format: KvFormat,
    /// Which of its pools are the source and the target.
    pub recoding: Recoding,
}

impl Recode {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        let Self { jobs, heads, format, recoding } = self;
        Plan::new(device, self, &Op::Recode { jobs, heads, format, recoding })
    }
}

impl Plan<Recode> {
    /// Runs the jobs, no two of which have the same target. Each pair of pools is the keys', then the values'.
    pub fn run(
        &self,
        stream: &Stream,
        jobs: View<'_, u32>,
        [keys, values]: [View<'_, u8>; 2],
        [target_keys, target_values]: [ViewMut<'_, u8>; 2],
    ) -> Result<()> {
        self.bind()
            .add(Role::Jobs, jobs)?
            .add(Role::Keys, keys)?
            .add(Role::Values, values)?
            .add(Role::OtherKeys, target_keys.as_view())?
            .add(Role::OtherValues, target_values.as_view())?
            .run(stream)
    }
}

/// TurboQuant's rotation of each row: fixed sign flips, then an orthonormal Walsh-Hadamard transform of each block. A
/// block is the largest power of two that divides `dim`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transform {
    /// The rows.
    pub rows: usize,
    /// The length of a row: a multiple of 16, up to 512.
    pub dim: usize,
    /// Whether it undoes the rotation.
    pub inverse: bool,
}

impl Transform {
    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Transform { rows: self.rows, dim: self.dim, inverse: self.inverse })
    }
}

impl Plan<Transform> {
    /// Transforms `input` into `output`.
    pub fn run(&self, stream: &Stream, input: View<'_, f32>, output: ViewMut<'_, f32>) -> Result<()> {
        self.bind().add(Role::Input, input)?.add(Role::Output, output.as_view())?.run(stream)
    }
}
