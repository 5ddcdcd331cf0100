//! A model's weights on a device.

use flashweld::{Buffer, Device, MatrixShape, QkvWeights, RopeFrequencies, WeightType, Weights};

use crate::{
    Checkpoint, Config, Progress, Quantization, Result,
    checkpoint::HostMatrix,
    part::{LayerPart, Part},
    quantize, to_floats,
};

/// The weights of a model, packed on a device. Any number of [`crate::Session`]s can share them.
pub struct Model {
    pub(super) config: Config,
    pub(super) device: Device,
    pub(super) embedding: Weights,
    pub(super) frequencies: RopeFrequencies,
    pub(super) layers: Vec<Layer>,
    pub(super) output_norm: Buffer<f32>,
    untied_output: Option<Weights>,
}

pub(super) struct Layer {
    pub attention_norm: Buffer<f32>,
    pub qkv: QkvWeights,
    pub qkv_bias: Option<Buffer<f32>>,
    pub attention_output: Weights,
    pub feed_forward_norm: Buffer<f32>,
    pub gate: Weights,
    pub up: Weights,
    pub down: Weights,
}

impl Layer {
    /// Q, K, V, the attention's output, gate, up and down.
    pub fn shapes(&self) -> [MatrixShape; 7] {
        let [query, key, value] = self.qkv.shapes();
        let [output, gate, up, down] = [&self.attention_output, &self.gate, &self.up, &self.down].map(Weights::shape);
        [query, key, value, output, gate, up, down]
    }
}

impl Model {
    /// Reads, optionally quantizes, repacks and uploads each tensor in turn.
    pub fn load(
        device: &Device,
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        report: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        Self::load_with(device, checkpoint, quantization, false, report)
    }

    /// The same weights, with every quantized matrix expanded to F32. No kernel of the CPU rounds activations for
    /// those, so there it shows what that rounding costs.
    pub fn load_dequantized(
        device: &Device,
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        report: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        Self::load_with(device, checkpoint, quantization, true, report)
    }

    fn load_with(
        device: &Device,
        checkpoint: &Checkpoint,
        quantization: Option<Quantization>,
        dequantized: bool,
        report: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let config = checkpoint.config();
        let total = Part::all(config).map(|part| checkpoint.tensor(part).shape.file_bytes() as u64).sum();
        let progress = Progress { task: "loading", done: 0, total };
        let mut loader = Loader { device, checkpoint, quantization, dequantized, progress, report };
        Ok(Self {
            config: config.clone(),
            device: device.clone(),
            embedding: loader.weights(Part::Embedding)?,
            frequencies: RopeFrequencies::new(device, &config.rope_frequencies())?,
            layers: (0..config.layers).map(|layer| loader.layer(layer)).collect::<Result<_>>()?,
            output_norm: loader.vectors([Part::OutputNorm])?,
            untied_output: (!config.tied).then(|| loader.weights(Part::Output)).transpose()?,
        })
    }

    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The bytes of matrices that a decode step reads.
    pub fn step_bytes(&self) -> usize {
        self.layers
            .iter()
            .flat_map(Layer::shapes)
            .chain([self.output().shape()])
            .map(|shape| shape.packed_bytes())
            .sum()
    }

    /// The device memory of the matrices, norms and biases.
    pub fn bytes(&self) -> usize {
        let vectors = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.attention_norm, &layer.feed_forward_norm].into_iter().chain(&layer.qkv_bias));
        let floats: usize = vectors.chain([&self.output_norm]).map(Buffer::len).sum();
        let embedding = if self.config.tied { 0 } else { self.embedding.shape().packed_bytes() };
        self.step_bytes() + embedding + floats * size_of::<f32>()
    }

    pub(super) fn output(&self) -> &Weights {
        self.untied_output.as_ref().unwrap_or(&self.embedding)
    }
}

struct Loader<'a> {
    device: &'a Device,
    checkpoint: &'a Checkpoint,
    quantization: Option<Quantization>,
    dequantized: bool,
    progress: Progress<'static>,
    report: &'a mut dyn FnMut(Progress<'_>),
}

impl Loader<'_> {
    fn layer(&mut self, index: usize) -> Result<Layer> {
        use LayerPart::*;
        let (config, part) = (self.checkpoint.config(), |part| Part::Layer(index, part));
        let [query, key, value] = [Query, Key, Value].map(|of| self.host_matrix(part(of)));
        let qkv = [query?, key?, value?];
        let matrices = [qkv[0].matrix()?, qkv[1].matrix()?, qkv[2].matrix()?];
        Ok(Layer {
            attention_norm: self.vectors([part(AttentionNorm)])?,
            qkv: QkvWeights::new(self.device, matrices, &config.qkv_epilogue())?,
            qkv_bias: config.qkv_bias.then(|| self.vectors(LayerPart::BIASES.map(part))).transpose()?,
            attention_output: self.weights(part(AttentionOutput))?,
            feed_forward_norm: self.vectors([part(FeedForwardNorm)])?,
            gate: self.weights(part(Gate))?,
            up: self.weights(part(Up))?,
            down: self.weights(part(Down))?,
        })
    }

    fn weights(&mut self, part: Part) -> Result<Weights> {
        Ok(Weights::new(self.device, self.host_matrix(part)?.matrix()?)?)
    }

    fn host_matrix(&mut self, part: Part) -> Result<HostMatrix> {
        let mut host = self.checkpoint.tensor(part).read()?;
        let wanted = self.quantization.map(|mix| mix.matrix_type(part, host.shape, self.checkpoint.config()));
        if let Some(weight_type) = wanted.filter(|&wanted| wanted != host.shape.weight_type) {
            host.bytes = Box::new(quantize(host.matrix()?, weight_type)?);
            host.shape.weight_type = weight_type;
        }
        if self.dequantized && host.shape.weight_type.is_quantized() {
            host.bytes = Box::new(Vec::from_iter(to_floats(host.matrix()?)?.into_iter().flat_map(f32::to_le_bytes)));
            host.shape.weight_type = WeightType::F32;
        }
        self.count(part);
        Ok(host)
    }

    /// Uploads vectors end to end.
    fn vectors<const N: usize>(&mut self, parts: [Part; N]) -> Result<Buffer<f32>> {
        let mut floats = Vec::new();
        for part in parts {
            floats.extend(self.checkpoint.tensor(part).read_vector()?);
            self.count(part);
        }
        Ok(Buffer::from_slice(self.device, &floats)?)
    }

    fn count(&mut self, part: Part) {
        self.progress.done += self.checkpoint.tensor(part).shape.file_bytes() as u64;
        (self.report)(self.progress);
    }
}
