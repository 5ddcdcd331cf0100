//! From a checkpoint's tensors to a device.
//!
//! A few threads each take a layer, or a large matrix, at a time. They hand the repacking to rayon's pool, so all the
//! cores repack while one of them maps a file or uploads, and the host holds only a few matrices.

use std::{
    sync::{
        Mutex, OnceLock, PoisonError,
        mpsc::{self, Sender},
    },
    thread,
};

use flashweld::{Buffer, Device, MatrixShape, QkvWeights, RopeFrequencies, WeightType, Weights};

use super::{Model, memory::require_free, model::Layer};
use crate::{
    Checkpoint, Error, Progress, Quantization, Result,
    checkpoint::HostMatrix,
    error::ensure,
    part::{LayerPart, Naming, Part},
    projections::Shapes,
    quantize, to_floats,
};

const MAX_LOADING_THREADS: usize = 6;
const TOO_LARGE: &str = "use a smaller model or type of weights, or another device";

#[derive(Clone, Copy)]
pub(super) struct Loader<'a> {
    pub device: &'a Device,
    pub checkpoint: &'a Checkpoint,
    pub quantization: Option<Quantization>,
    pub dequantized: bool,
}

/// What a thread loads at a time, with the place for it.
enum Task<'a> {
    Matrix(Part, &'a mut Option<Weights>),
    Layer(usize, &'a mut Option<Layer>),
}

impl Loader<'_> {
    pub fn model(self, report: &mut dyn FnMut(Progress<'_>)) -> Result<Model> {
        let (device, config) = (self.device, self.checkpoint.config());
        let shapes = Shapes::new(config, |part| self.shape(part));
        require_free(device, "the model's weights", shapes.bytes(config), TOO_LARGE)?;

        let (mut embedding, mut untied_output) = (None, None);
        let mut layers = Vec::from_iter((0..config.layers).map(|_| None));
        let output_norm = self.vectors([Part::OutputNorm], 1.0)?;
        let mut tasks = vec![Task::Matrix(Part::Embedding, &mut embedding)];
        tasks.extend((!config.tied).then_some(Task::Matrix(Part::Output, &mut untied_output)));
        tasks.extend(layers.iter_mut().enumerate().map(|(index, place)| Task::Layer(index, place)));
        self.run(tasks, report)?;

        Ok(Model {
            config: config.clone(),
            device: device.clone(),
            shapes,
            embedding: embedding.expect("every task has run"),
            layers: layers.into_iter().flatten().collect(),
            output_norm,
            untied_output,
        })
    }

    /// Does the tasks, until one fails. Progress counts the file's bytes of matrices.
    fn run(self, tasks: Vec<Task<'_>>, report: &mut dyn FnMut(Progress<'_>)) -> Result<()> {
        let config = self.checkpoint.config();
        let matrices = || Part::all(config).filter(|part| part.dimensions(config).len() == 2);
        let file_bytes = |part| self.checkpoint.tensor(part).shape.file_bytes() as u64;
        let mut progress = Progress { task: "loading", done: 0, total: matrices().map(file_bytes).sum() };
        report(progress);

        let (tasks, failure) = (Mutex::new(tasks.into_iter()), OnceLock::new());
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next().filter(|_| failure.get().is_none());
        let work = |loaded: Sender<Part>| {
            while let Some(task) = next() {
                let outcome = match task {
                    Task::Matrix(part, place) => self.weights(part, &loaded).map(|weights| *place = Some(weights)),
                    Task::Layer(index, place) => self.layer(index, &loaded).map(|layer| *place = Some(layer)),
                };
                if let Err(error) = outcome {
                    failure.get_or_init(|| error);
                }
            }
        };
        thread::scope(|scope| {
            let (sender, loaded) = mpsc::channel();
            for sender in std::iter::repeat_n(sender, rayon::current_num_threads().min(MAX_LOADING_THREADS)) {
                scope.spawn(|| work(sender));
            }
            for part in loaded {
                progress.done += file_bytes(part);
                report(progress);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn layer(self, index: usize, loaded: &Sender<Part>) -> Result<Layer> {
        use LayerPart::*;
        let (config, part) = (self.checkpoint.config(), |part| Part::Layer(index, part));
        let (architecture, weights) = (config.architecture, |of| self.weights(part(of), loaded));
        let post_norm = |of| architecture.post_norms.then(|| self.vectors([part(of)], config.stream_divisor()));
        let qkv = {
            let [query, key, value] = [Query, Key, Value].map(|of| self.host_matrix(part(of), loaded));
            let (query, key, value, epilogue) = (query?, key?, value?, config.qkv_epilogue(config.plain_write()));
            QkvWeights::new(self.device, [query.matrix()?, key.matrix()?, value.matrix()?], &epilogue)?
        };
        Ok(Layer {
            attention_norm: self.vectors([part(AttentionNorm)], 1.0)?,
            qkv,
            qkv_bias: config.qkv_bias.then(|| self.vectors(LayerPart::BIASES.map(part), 1.0)).transpose()?,
            head_norms: architecture
                .head_norms
                .then(|| self.vectors(LayerPart::HEAD_NORMS.map(part), 1.0))
                .transpose()?,
            frequencies: RopeFrequencies::new(self.device, &config.rope_frequencies_of(index))?,
            attention_output: weights(AttentionOutput)?,
            attention_post_norm: post_norm(AttentionPostNorm).transpose()?,
            feed_forward_norm: self.vectors([part(FeedForwardNorm)], 1.0)?,
            gate: weights(Gate)?,
            up: weights(Up)?,
            down: weights(Down)?,
            feed_forward_post_norm: post_norm(FeedForwardPostNorm).transpose()?,
        })
    }

    fn weights(self, part: Part, loaded: &Sender<Part>) -> Result<Weights> {
        Ok(Weights::new(self.device, self.host_matrix(part, loaded)?.matrix()?)?)
    }

    fn shape(self, part: Part) -> MatrixShape {
        let shape = self.checkpoint.quantized_shape(part, self.quantization);
        let is_expanded = self.dequantized && shape.weight_type.is_quantized();
        MatrixShape { weight_type: if is_expanded { WeightType::F32 } else { shape.weight_type }, ..shape }
    }

    fn host_matrix(self, part: Part, loaded: &Sender<Part>) -> Result<HostMatrix> {
        let mut host = self.checkpoint.tensor(part).read()?;
        let shape = self.checkpoint.quantized_shape(part, self.quantization);
        if shape != host.shape {
            host = HostMatrix { shape, bytes: Box::new(quantize(host.matrix()?, shape.weight_type)?) };
        }
        if self.shape(part) != shape {
            let bytes = Vec::from_iter(to_floats(host.matrix()?)?.into_iter().flat_map(f32::to_le_bytes));
            host = HostMatrix { shape: self.shape(part), bytes: Box::new(bytes) };
        }
        // Nobody listens only if the callback has panicked.
        let _ = loaded.send(part);
        Ok(host)
    }

    /// Uploads vectors end to end, divided by `divisor`.
    fn vectors<const N: usize>(self, parts: [Part; N], divisor: f32) -> Result<Buffer<f32>> {
        let mut floats = Vec::new();
        for part in parts {
            let vector = self.checkpoint.tensor(part).read_vector()?;
            let wrong = |what| Error::damaged(&self.checkpoint.path, format!("`{}` {what}", part.name(Naming::Gguf)));
            ensure!(vector.iter().all(|element| element.is_finite()), wrong("holds values that are not numbers"));
            // A download that sets its whole length aside first leaves zeros, which would run and give nonsense.
            let is_needed = matches!(part, Part::OutputNorm | Part::Layer(_, LayerPart::AttentionNorm));
            ensure!(!is_needed || vector.iter().any(|&element| element != 0.0), wrong("is all zeros"));
            floats.extend(vector.iter().map(|element| element / divisor));
        }
        Ok(Buffer::from_slice(self.device, &floats)?)
    }
}
