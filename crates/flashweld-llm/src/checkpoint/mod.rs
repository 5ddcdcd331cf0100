//! A model before it is on a device: its [`Config`], and where each tensor's bytes are.

mod file;
mod from_folder;
mod from_gguf;
mod synthetic;

use std::{collections::HashMap, path::Path, sync::Arc};

pub(crate) use file::{FileTensor, OpenFile};
use flashweld::{Matrix, MatrixShape};
pub(crate) use from_folder::{read_config, read_json, weight_files};
pub use synthetic::Synthetic;

use crate::{
    Config, Error, Result,
    error::ensure,
    part::{Naming, Part},
    quantize::to_floats,
};

/// A model whose description has been read and checked, and whose weights have not.
pub struct Checkpoint {
    config: Config,
    tensors: HashMap<Part, Tensor>,
}

/// A matrix, or a vector as a matrix of one row.
pub(crate) struct Tensor {
    pub shape: MatrixShape,
    storage: Storage,
}

enum Storage {
    File { file: Arc<OpenFile>, offset: usize },
    Random { part: Part, seed: u64 },
}

/// The bytes of a matrix in host memory.
pub(crate) struct HostMatrix {
    pub shape: MatrixShape,
    pub bytes: Box<dyn AsRef<[u8]>>,
}

impl Checkpoint {
    /// Opens a GGUF file (any shard of a split one), or a folder with `config.json` and safetensors.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return from_folder::open(path);
        }
        ensure!(
            path.extension().is_none_or(|extension| extension != "safetensors"),
            Error::malformed(path, "holds only weights: give the folder that has it and `config.json`")
        );
        from_gguf::open(path)
    }

    /// The architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Drops all layers after the first `layers`.
    pub fn keep_layers(&mut self, layers: usize) -> Result<()> {
        let present = self.config.layers;
        ensure!(
            (1..=present).contains(&layers),
            Error::Request(format!("the model has {present} layers, so {layers} cannot be kept"))
        );
        self.config.layers = layers;
        Ok(())
    }

    /// Finds each tensor that `config` needs. One that is left over would change the model, so it is refused.
    fn from_tensors(path: &Path, config: Config, naming: Naming, found: Vec<FileTensor>) -> Result<Self> {
        config.validate(path)?;
        let mut by_name = HashMap::new();
        for tensor in found {
            if let Some(twin) = by_name.insert(tensor.name.clone(), tensor) {
                return Err(Error::malformed(path, format!("has the tensor `{}` twice", twin.name)));
            }
        }
        let mut tensors = HashMap::new();
        for part in Part::all(&config) {
            let name = part.name(naming);
            let tensor = by_name.remove(&name).ok_or_else(|| Error::malformed(path, format!("has no `{name}`")))?;
            tensors.insert(part, tensor.check(&part.dimensions(&config))?);
        }
        match by_name.keys().min() {
            Some(name) => Err(Error::unsupported(path, format!("the tensor `{name}`"))),
            None => Ok(Self { config, tensors }),
        }
    }

    /// One of [`Part::all`].
    pub(crate) fn tensor(&self, part: Part) -> &Tensor {
        &self.tensors[&part]
    }
}

impl Tensor {
    pub fn read(&self) -> Result<HostMatrix> {
        let bytes: Box<dyn AsRef<[u8]>> = match self.storage {
            Storage::File { ref file, offset } => Box::new(file.map(offset, self.shape.file_bytes())?),
            Storage::Random { part, seed } => Box::new(synthetic::generate(part, self.shape, seed)),
        };
        Ok(HostMatrix { shape: self.shape, bytes })
    }

    pub fn read_vector(&self) -> Result<Vec<f32>> {
        to_floats(self.read()?.matrix()?)
    }
}

impl HostMatrix {
    pub fn matrix(&self) -> Result<Matrix<'_>> {
        Ok(Matrix::new(self.shape, (*self.bytes).as_ref())?)
    }
}
