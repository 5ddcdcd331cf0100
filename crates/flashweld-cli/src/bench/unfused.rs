//! Projections as a chain of separate ops: the baseline that fusion is measured against.

use flashweld::{
    Buffer, Device, Epilogue, Gate, Input, InputForm, Matmul, Plan, Projection, Quantize, RmsNorm, RopeCache, Stream,
    ViewMut, Weights, Workspace,
};

use super::prompt::Prompt;

/// RMSNorm if the input asks for it, quantization if the weights do, a matmul for each matrix of one type, and the
/// epilogue.
pub struct UnfusedPlans {
    norm: Option<Plan<RmsNorm>>,
    pub quantize: Option<Plan<Quantize>>,
    pub matmuls: Vec<Plan<Matmul>>,
    finish: Option<Finish>,
}

enum Finish {
    Gate(Plan<Gate>),
    Rope(Plan<RopeCache>),
}

/// The plans, with the buffers between them.
pub struct Unfused<'a> {
    plans: &'a UnfusedPlans,
    normed: Buffer<f32>,
    codes: Buffer<i8>,
    scales: Buffer<f32>,
    products: Vec<Buffer<f32>>,
}

impl UnfusedPlans {
    pub fn new(device: &Device, projection: &Projection) -> flashweld::Result<Self> {
        let Projection { tokens, ref matrices, input, epilogue, kernel } = *projection;
        let (width, quantized) = (projection.columns(), matrices[0].weight_type.is_quantized());
        let norm = match input {
            InputForm::Normed { epsilon } => Some(RmsNorm::new(tokens, width, epsilon).plan(device)?),
            _ => None,
        };
        let finish = match epilogue {
            Epilogue::Store | Epilogue::Add => None,
            Epilogue::Gate(activation) => {
                Some(Finish::Gate(Gate { tokens, width: matrices[0].rows, activation }.plan(device)?))
            }
            Epilogue::Qkv(epilogue) => Some(Finish::Rope(RopeCache::new(tokens, epilogue).plan(device)?)),
        };
        let input = if quantized { InputForm::Quantized } else { InputForm::Float };
        let residual = epilogue == Epilogue::Add;
        let matmul = |&weights| Matmul { weights, tokens, input, residual, kernel }.plan(device);
        Ok(Self {
            norm,
            quantize: quantized.then(|| Quantize { tokens, width }.plan(device)).transpose()?,
            matmuls: matrices.iter().map(matmul).collect::<Result<_, _>>()?,
            finish,
        })
    }

    pub fn with_buffers(&self, device: &Device) -> flashweld::Result<Unfused<'_>> {
        let Matmul { tokens, weights, .. } = *self.matmuls[0].descriptor();
        let quantize = self.quantize.as_ref().map(Plan::descriptor);
        let product = |plan: &Plan<Matmul>| Buffer::zeros(device, tokens * plan.descriptor().weights.rows);
        Ok(Unfused {
            plans: self,
            normed: Buffer::zeros(device, tokens * weights.columns)?,
            codes: Buffer::zeros(device, quantize.map_or(0, |_| tokens * weights.columns))?,
            scales: Buffer::zeros(device, quantize.map_or(0, Quantize::scales_len))?,
            products: self.matmuls.iter().map(product).collect::<Result<_, _>>()?,
        })
    }
}

impl Unfused<'_> {
    /// `prompt` is there for QKV.
    pub fn run(
        &mut self,
        stream: &Stream,
        weights: &[Weights],
        input: Input<'_>,
        (output, prompt): (ViewMut<'_, f32>, Option<&mut Prompt>),
        workspace: &mut Workspace,
    ) -> flashweld::Result<()> {
        let (Self { plans, normed, codes, scales, products }, mut input) = (self, input);
        if let (Some(plan), Input::Normed { input: floats, norm }) = (&plans.norm, input) {
            plan.run(stream, floats, norm, normed.view_mut())?;
            input = normed.view().into();
        }
        if let (Some(plan), Input::Float(floats)) = (&plans.quantize, input) {
            plan.run(stream, floats, codes.view_mut(), scales.view_mut())?;
            input = Input::Quantized { codes: codes.view(), scales: scales.view() };
        }
        let Some(finish) = &plans.finish else {
            return plans.matmuls[0].run(stream, &weights[0], input, output, workspace);
        };
        for ((plan, weights), product) in plans.matmuls.iter().zip(weights).zip(&mut *products) {
            plan.run(stream, weights, input, product.view_mut(), workspace)?;
        }
        match finish {
            Finish::Gate(plan) => plan.run(stream, [0, 1].map(|index| products[index].view()), output),
            Finish::Rope(plan) => {
                let views = prompt.expect("QKV has a prompt").views(plan.descriptor().tokens, output)?;
                plan.run(stream, [0, 1, 2].map(|index| products[index].view()), None, views)
            }
        }
    }
}
