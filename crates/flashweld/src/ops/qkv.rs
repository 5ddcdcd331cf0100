use flashweld_core::{
    op::{Epilogue, Op, Projection},
    operand::Role,
};

use crate::{
    Device, Input, InputForm, MatmulKernel, MatrixShape, Plan, QkvEpilogue, QkvWeights, Result, RopeFrequencies,
    Stream, View, ViewMut, Workspace, plan::Binder,
};

/// Everything before attention in one launch: RMSNorm, the Q, K and V projections, bias, RoPE and the cache write.
/// Each step but the projections is optional.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// // One head of two elements, whose Q, K and V are all the identity.
/// let (heads, rope) = (Heads { query: 1, kv: 1, dim: 2 }, Rope { pairing: RopePairing::Adjacent, rotary_dim: 2 });
/// let epilogue = QkvEpilogue { heads, bias: false, rope: Some(rope), cache: None, sequence_tokens: 1 };
/// let shape = MatrixShape::new(WeightType::F32, 2, 2);
/// let identity = Matrix::new(shape, bytemuck::cast_slice(&[1.0f32, 0.0, 0.0, 1.0]))?;
/// let weights = QkvWeights::new(&device, [identity; 3], &epilogue)?;
/// let frequencies = RopeFrequencies::new(&device, &rope.frequencies(10_000.0))?;
/// let (input, positions) = (Buffer::from_slice(&device, &[1.0f32, 0.0])?, Buffer::from_slice(&device, &[3u32])?);
/// let zeros = || Buffer::zeros(&device, 2);
/// let (mut queries, mut keys, mut values) = (zeros()?, zeros()?, zeros()?);
///
/// let plan = Qkv::new([shape; 3], 1, epilogue).plan(&device)?;
/// let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
/// let views = QkvViews {
///     bias: None,
///     frequencies: Some(&frequencies),
///     positions: Some(positions.view()),
///     queries: queries.view_mut(),
///     kv: KvOutput::Floats { keys: keys.view_mut(), values: values.view_mut() },
/// };
/// plan.run(&stream, &weights, input.view().into(), views, &mut workspace)?;
///
/// // At position 3, Q and K have turned by three radians, and V has not.
/// assert!((stream.to_vec(keys.view())?[1] - f32::sin(3.0)).abs() < 1e-5);
/// assert_eq!(stream.to_vec(values.view())?, [1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Qkv {
    /// The Q, K and V matrices. They are equally wide, and each has its own type.
    pub weights: [MatrixShape; 3],
    /// The columns of activations.
    pub tokens: usize,
    /// The form of the activations.
    pub input: InputForm,
    /// The heads, and what follows the projections.
    pub epilogue: QkvEpilogue,
    /// Which kernel to use.
    pub kernel: MatmulKernel,
}

/// What a [`QkvEpilogue`] reads and writes. Each `Option` is `Some` exactly when the epilogue uses it.
pub struct QkvViews<'a> {
    /// The biases of Q, K and V, end to end.
    pub bias: Option<View<'a, f32>>,
    /// RoPE's `rotary_dim / 2` frequencies.
    pub frequencies: Option<&'a RopeFrequencies>,
    /// Each token's position in its sequence, for RoPE and for the cache.
    pub positions: Option<View<'a, u32>>,
    /// Gets the queries, by token, head and dimension.
    pub queries: ViewMut<'a, f32>,
    /// Gets the keys and values.
    pub kv: KvOutput<'a>,
}

/// Where keys and values go.
pub enum KvOutput<'a> {
    /// Into f32 arrays, by token, KV head and dimension.
    Floats {
        /// Gets the keys.
        keys: ViewMut<'a, f32>,
        /// Gets the values.
        values: ViewMut<'a, f32>,
    },
    /// Into each token's slot of the [exact pools](crate::PagedKv::exact) of a cache. A token whose position is past its row
    /// of the table, or whose page is not in the pool, is not written.
    Cache {
        /// The pool of keys.
        keys: ViewMut<'a, u8>,
        /// The pool of values.
        values: ViewMut<'a, u8>,
        /// A row of page numbers for every [`QkvEpilogue::sequence_tokens`] tokens.
        page_table: View<'a, u32>,
    },
}

impl QkvViews<'_> {
    fn bind(&self, binder: &mut Binder<'_>, epilogue: &QkvEpilogue) -> Result<()> {
        binder
            .add_some(Role::Bias, self.bias)?
            .add_some(Role::Turns, self.frequencies.map(|frequencies| frequencies.0.view()))?
            .add_some(Role::Positions, self.positions)?
            .add(Role::Output, self.queries.as_view())?;
        match (&self.kv, epilogue.cache.is_some()) {
            (KvOutput::Floats { keys, values }, false) => {
                binder.add(Role::Keys, keys.as_view())?.add(Role::Values, values.as_view())?
            }
            (KvOutput::Cache { keys, values, page_table }, true) => binder
                .add(Role::Keys, keys.as_view())?
                .add(Role::Values, values.as_view())?
                .add(Role::PageTable, *page_table)?,
            (_, cache) => {
                let (needed, cache) = if cache { ("Cache", "set") } else { ("Floats", "`None`") };
                return Err(binder.refuse(Role::Keys, format!("must be `KvOutput::{needed}`, as `cache` is {cache}")));
            }
        };
        Ok(())
    }
}

impl Qkv {
    /// The projections of float activations.
    pub const fn new(weights: [MatrixShape; 3], tokens: usize, epilogue: QkvEpilogue) -> Self {
        Self { weights, tokens, input: InputForm::Float, epilogue, kernel: MatmulKernel::Auto }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        Plan::new(device, self, &Op::Project(self.into()))
    }
}

impl From<Qkv> for Projection {
    fn from(Qkv { weights, tokens, input, epilogue, kernel }: Qkv) -> Self {
        Self { tokens, matrices: weights.into(), input, epilogue: Epilogue::Qkv(epilogue), kernel }
    }
}

impl Plan<Qkv> {
    /// Projects `input` into the outputs of `views`.
    pub fn run(
        &self,
        stream: &Stream,
        weights: &QkvWeights,
        input: Input<'_>,
        views: QkvViews<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let (mut binder, descriptor) = (self.bind(), self.descriptor());
        weights.bind(&mut binder, descriptor.weights, &descriptor.epilogue)?;
        input.bind(&mut binder)?;
        views.bind(&mut binder, &descriptor.epilogue)?;
        binder.run_with(stream, workspace)
    }
}

/// The last step of [`Qkv`] on its own: bias, RoPE and the cache write, on Q, K and V that are already in memory.
/// In the place of the bias it can normalize each head of Q and K, as Qwen3 and Gemma 3 do.
///
/// ```
/// # use flashweld::*;
/// # let device = Device::cpu(None)?;
/// # let stream = device.stream()?;
/// let heads = Heads { query: 1, kv: 1, dim: 8 };
/// let epilogue = QkvEpilogue { heads, bias: false, rope: None, cache: Some(KvFormat::F16), sequence_tokens: 1 };
/// let (product, mut queries) = (Buffer::from_slice(&device, &[0.5f32; 8])?, Buffer::zeros(&device, 8)?);
/// let (positions, table) = (Buffer::from_slice(&device, &[2u32])?, Buffer::from_slice(&device, &[0u32])?);
/// let pool = || Buffer::<f16>::zeros(&device, heads.page_elements());
/// let (mut keys, mut values) = (pool()?, pool()?);
///
/// let page_table = table.view();
/// let kv = KvOutput::Cache { keys: keys.view_mut().cast(), values: values.view_mut().cast(), page_table };
/// let positions = Some(positions.view());
/// let views = QkvViews { bias: None, frequencies: None, positions, queries: queries.view_mut(), kv };
/// RopeCache::new(1, epilogue).plan(&device)?.run(&stream, [product.view(); 3], None, views)?;
///
/// // Position 2 is the third row of the sequence's first page.
/// assert_eq!(stream.to_vec(keys.slice(16..24)?)?, [f16::from_f32(0.5); 8]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RopeCache {
    /// The tokens.
    pub tokens: usize,
    /// The heads, and which of the steps to take.
    pub epilogue: QkvEpilogue,
    /// The epsilon of an RMSNorm of each head of Q and K, before RoPE.
    pub head_norm: Option<f32>,
}

impl RopeCache {
    /// The epilogue with no head norms.
    pub const fn new(tokens: usize, epilogue: QkvEpilogue) -> Self {
        Self { tokens, epilogue, head_norm: None }
    }

    /// Validates the descriptor and compiles its kernel.
    pub fn plan(self, device: &Device) -> Result<Plan<Self>> {
        let Self { tokens, epilogue, head_norm } = self;
        epilogue.heads.validate("RoPE")?;
        let rows = epilogue.heads.widths().into();
        Plan::new(device, self, &Op::Finish { tokens, rows, epilogue: Epilogue::Qkv(epilogue), head_norm })
    }
}

impl Plan<RopeCache> {
    /// Turns the Q, K and V of `products`, each by token, head and dimension, into the outputs of `views`. Exactly if
    /// the plan has head norms, `norms` holds the weights of a head of Q and then those of K.
    pub fn run(
        &self,
        stream: &Stream,
        products: [View<'_, f32>; 3],
        norms: Option<View<'_, f32>>,
        views: QkvViews<'_>,
    ) -> Result<()> {
        let mut binder = self.bind();
        for (index, product) in (0..).zip(products) {
            binder.add(Role::Matrix(index), product)?;
        }
        views.bind(binder.add_some(Role::Norm, norms)?, &self.descriptor().epilogue)?;
        binder.run(stream)
    }
}
