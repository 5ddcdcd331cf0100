//! Projections as a chain of separate ops: the baseline that fusion is measured against.

use flashweld::{
    Device, Input, InputForm, Matmul, MatmulKernel, MatrixShape, Plan, Quantize, RmsNorm, Stream, Weights, Workspace,
};
use flashweld_check::{Failure, Guarded, Rig, data::DeviceActivations};

/// RMSNorm if the input asks for it, quantization if the weights do, and a matmul for each matrix of one type.
pub struct UnfusedPlans {
    norm: Option<Plan<RmsNorm>>,
    quantize: Option<Plan<Quantize>>,
    matmuls: Vec<Plan<Matmul>>,
}

/// The plans, with the buffers between them.
pub struct Unfused<'a> {
    plans: &'a UnfusedPlans,
    normed: Guarded<f32>,
    codes: Guarded<i8>,
    scales: Guarded<f32>,
    workspace: Workspace,
    /// The product of each matrix.
    pub products: Vec<Guarded<f32>>,
}

impl UnfusedPlans {
    pub fn new(
        device: &Device,
        matrices: &[MatrixShape],
        tokens: usize,
        input: InputForm,
        kernel: MatmulKernel,
    ) -> flashweld::Result<Self> {
        let (width, quantized) = (matrices[0].columns, matrices[0].weight_type.is_quantized());
        let norm = match input {
            InputForm::Normed { epsilon } => Some(RmsNorm { tokens, width, epsilon }.plan(device)?),
            _ => None,
        };
        let input = if quantized { InputForm::Quantized } else { InputForm::Float };
        let matmul = |&shape| Matmul { input, kernel, ..Matmul::new(shape, tokens) }.plan(device);
        Ok(Self {
            norm,
            quantize: quantized.then(|| Quantize { tokens, width }.plan(device)).transpose()?,
            matmuls: matrices.iter().map(matmul).collect::<Result<_, _>>()?,
        })
    }

    pub fn with_buffers(&self, rig: &Rig) -> Result<Unfused<'_>, Failure> {
        let Matmul { tokens, weights: MatrixShape { columns: width, .. }, .. } = *self.matmuls[0].descriptor();
        let quantize = self.quantize.as_ref().map(Plan::descriptor);
        let product = |plan: &Plan<Matmul>| rig.output(tokens * plan.descriptor().weights.rows);
        Ok(Unfused {
            plans: self,
            normed: rig.output(tokens * width)?,
            codes: rig.output(quantize.map_or(0, |_| tokens * width))?,
            scales: rig.output(quantize.map_or(0, Quantize::scales_len))?,
            workspace: rig.workspace(self.matmuls.iter().map(Plan::workspace_bytes).fold(0, usize::max))?,
            products: self.matmuls.iter().map(product).collect::<Result<_, _>>()?,
        })
    }
}

impl Unfused<'_> {
    pub fn run(&mut self, stream: &Stream, weights: &[Weights], input: &DeviceActivations) -> flashweld::Result<()> {
        let mut floats = input.values.view();
        if let Some(norm) = &self.plans.norm {
            norm.run(stream, floats, input.norm.view(), self.normed.view_mut())?;
            floats = self.normed.view();
        }
        let mut input = Input::Float(floats);
        if let Some(quantize) = &self.plans.quantize {
            quantize.run(stream, floats, self.codes.view_mut(), self.scales.view_mut())?;
            input = Input::Quantized { codes: self.codes.view(), scales: self.scales.view() };
        }
        for ((plan, weights), product) in self.plans.matmuls.iter().zip(weights).zip(&mut self.products) {
            plan.run(stream, weights, input, product.view_mut(), &mut self.workspace)?;
        }
        Ok(())
    }
}
