use flashweld_core::{op::Op, operand::Role};

use crate::{Device, Heads, KvFormat, Plan, Recoding, Result, Stream, View, ViewMut};

/// Moves whole pages of keys and values between pools, and codes or decodes them on the way.
///
/// A job is three page numbers: the source, the target, and [`crate::NO_PAGE`] unless the page is its sequence's first.
/// Then it is the coded page of the first four tokens, which [`Recoding::Encode`] writes and [`Recoding::Decode`] reads.
/// A job whose source or target is not in its pool is skipped, so [`crate::NO_PAGE`] pads the list.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let (heads, format) = (Heads { query: 1, kv: 1, dim: 16 }, KvFormat::both(KvCode::Tq8));
/// let rows: Vec<f16> = (0..heads.page_elements()).map(|index| f16::from_f32((index as f32).sin())).collect();
/// let page = Buffer::from_slice(&device, &rows)?;
/// let pool = |format: KvFormat, side| Buffer::<u8>::zeros(&device, format.page_bytes(side, heads));
/// let mut coded = [pool(format, Side::Keys)?, pool(format, Side::Values)?];
/// let mut decoded = [pool(format.exact(), Side::Keys)?, pool(format.exact(), Side::Values)?];
///
/// let job = Buffer::from_slice(&device, &[0, 0, NO_PAGE])?;
/// let plan = |recoding| Recode { jobs: 1, heads, format, recoding }.plan(&device);
/// let (encode, decode) = (plan(Recoding::Encode)?, plan(Recoding::Decode)?);
/// encode.run(&stream, job.view(), [page.view().cast(); 2], coded.each_mut().map(Buffer::view_mut))?;
/// decode.run(&stream, job.view(), coded.each_ref().map(Buffer::view), decoded.each_mut().map(Buffer::view_mut))?;
///
/// let keys = stream.to_vec(decoded[0].view().cast::<f16>())?;
/// assert!(keys.iter().zip(rows).all(|(after, before)| (after.to_f32() - before.to_f32()).abs() < 0.02));
/// # Ok::<(), Error>(())
/// ```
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
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let mut outlier = [0.0f32; 16];
/// outlier[5] = 8.0;
/// let (input, mut output) = (Buffer::from_slice(&device, &outlier)?, Buffer::zeros(&device, 16)?);
///
/// Transform { rows: 1, dim: 16, inverse: false }.plan(&device)?.run(&stream, input.view(), output.view_mut())?;
/// // The row keeps its norm, which is now spread evenly.
/// assert!(stream.to_vec(output.view())?.iter().all(|element| element.abs() == 2.0));
/// # Ok::<(), Error>(())
/// ```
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
