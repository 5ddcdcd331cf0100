//! A model's weights on a device.

use flashweld::{Buffer, Device, KvCache, QkvWeights, RopeFrequencies, Weights};
use rayon::prelude::*;

use super::{
    Options,
    load::Loader,
    pass::{Job, Sizes},
    plans::Planner,
};
use crate::{Checkpoint, Config, Progress, Quantization, Result, projections::Shapes};

/// The weights of a model, packed on a device. Any number of [`crate::Session`]s can share them.
pub struct Model {
    pub(super) config: Config,
    pub(super) device: Device,
    pub(super) shapes: Shapes,
    pub(super) embedding: Weights,
    pub(super) layers: Vec<Layer>,
    pub(super) output_norm: Buffer<f32>,
    pub(super) untied_output: Option<Weights>,
}

pub(super) struct Layer {
    pub attention_norm: Buffer<f32>,
    pub qkv: QkvWeights,
    pub qkv_bias: Option<Buffer<f32>>,
    /// Those of Q and of K, end to end.
    pub head_norms: Option<Buffer<f32>>,
    pub frequencies: RopeFrequencies,
    pub attention_output: Weights,
    pub attention_post_norm: Option<Buffer<f32>>,
    pub feed_forward_norm: Buffer<f32>,
    pub gate: Weights,
    pub up: Weights,
    pub down: Weights,
    pub feed_forward_post_norm: Option<Buffer<f32>>,
}

impl Model {
    /// Reads, optionally quantizes, repacks and uploads the tensors. A model that the device has no room for is refused
    /// before any is read.
    pub fn load(
        device: &Device,
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        report: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        Loader { device, checkpoint, quantization, dequantized: false }.model(report)
    }

    /// Compiles the kernels with which a session of these options answers a prompt of `prompt_tokens`. It needs no weights,
    /// so another thread can call it while they load.
    pub fn compile_for(
        device: &Device,
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        options: &Options,
        prompt_tokens: usize,
    ) -> Result<()> {
        let (config, shapes) = (checkpoint.config(), &checkpoint.shapes(quantization));
        let sizes = Sizes::new(config, device.info().kind, options)?;
        sizes.require_room(prompt_tokens)?;
        let cache = &KvCache::new(device, sizes.cache_for(config, prompt_tokens))?;
        let planner = Planner { device, config, shapes, cache, sampling: options.sampling };
        let passes = sizes.passes(Job::Fill, 0, prompt_tokens, sizes.after_prompt(prompt_tokens));
        passes.into_par_iter().try_for_each(|pass| planner.plans(pass).map(drop))
    }

    /// The same weights as [`Model::load`], with every quantized matrix expanded to F32. No kernel of the CPU rounds
    /// activations for those, so there it shows what that rounding costs.
    pub fn load_dequantized(
        device: &Device,
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        report: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        Loader { device, checkpoint, quantization, dequantized: true }.model(report)
    }

    /// The sizes and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The bytes of matrices that a decode step reads.
    pub fn step_bytes(&self) -> usize {
        self.shapes.step_bytes()
    }

    /// The device memory of the matrices, norms and biases.
    pub fn bytes(&self) -> usize {
        self.shapes.bytes(&self.config)
    }

    pub(super) fn output(&self) -> &Weights {
        self.untied_output.as_ref().unwrap_or(&self.embedding)
    }
}
