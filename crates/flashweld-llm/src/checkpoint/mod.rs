//! A model before it is on a device: its [`Config`], and where each tensor's bytes are.

mod file;
mod from_folder;
mod from_gguf;
mod settings;
mod synthetic;

use std::{
    collections::HashMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use file::{FileTensor, OpenFile, impostor};
use flashweld::{Matrix, MatrixShape, WeightType};
pub(crate) use from_folder::{read_json, weight_files};
pub(crate) use from_gguf::{ROPE_FACTORS, screen_header};
pub(crate) use settings::read_config;
pub use synthetic::Synthetic;

use crate::{
    Config, Error, Result,
    error::ensure,
    part::{Naming, Part},
    quantize::to_floats,
};

/// A model whose description has been read and checked, and whose weights have not.
pub struct Checkpoint {
    /// The file or folder, or the name of a synthetic model.
    pub(crate) path: PathBuf,
    config: Config,
    tensors: HashMap<Part, Tensor>,
}

/// A matrix, or a vector as a matrix of one row.
pub(crate) struct Tensor {
    pub shape: MatrixShape,
    storage: Storage,
}

enum Storage {
    File {
        file: Arc<OpenFile>,
        offset: usize,
    },
    /// One more than each element of a vector, as F32.
    PlusOne(Box<Tensor>),
    Random {
        part: Part,
        seed: u64,
    },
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
            path.extension().is_none_or(|extension| extension != "safetensors" && extension != "json"),
            Error::malformed(path, "is only a part of a model: give the folder that has `config.json` and the weights")
        );
        from_gguf::open(path)
    }

    /// The sizes and options.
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
        let mut by_name = HashMap::new();
        for tensor in found {
            if let Some(twin) = by_name.insert(tensor.name.clone(), tensor) {
                return Err(Error::damaged(path, format!("has the tensor `{}` twice", twin.name)));
            }
        }
        let (mut tensors, mut extents) = (HashMap::new(), Vec::new());
        for part in Part::all(&config) {
            let name = part.name(naming);
            let tensor = by_name.remove(&name).ok_or_else(|| Error::damaged(path, format!("has no `{name}`")))?;
            let (file, start) = (Arc::as_ptr(&tensor.file), tensor.offset);
            let tensor = tensor.check(&part.dimensions(&config))?;
            extents.push((file, start, start + tensor.shape.file_bytes(), name));
            let is_centred = matches!(naming, Naming::Transformers(family) if family.centred_norms && part.is_norm());
            tensors.insert(part, if is_centred { tensor.plus_one() } else { tensor });
        }
        if let Some(name) = by_name.keys().min() {
            return Err(Error::unsupported(path, format!("the tensor `{name}`")));
        }
        // Otherwise a small file could claim any amount of memory.
        extents.sort_unstable();
        for [(file, _, end, name), (next_file, start, _, next)] in extents.array_windows() {
            ensure!(file != next_file || end <= start, Error::damaged(path, format!("`{name}` overlaps `{next}`")));
        }
        Ok(Self { path: path.into(), config, tensors })
    }

    /// One of [`Part::all`].
    pub(crate) fn tensor(&self, part: Part) -> &Tensor {
        &self.tensors[&part]
    }
}

impl Tensor {
    fn plus_one(self) -> Self {
        let shape = MatrixShape { weight_type: WeightType::F32, ..self.shape };
        Self { shape, storage: Storage::PlusOne(Box::new(self)) }
    }

    pub fn read(&self) -> Result<HostMatrix> {
        let bytes: Box<dyn AsRef<[u8]>> = match self.storage {
            Storage::File { ref file, offset } => Box::new(file.map(offset, self.shape.file_bytes())?),
            Storage::PlusOne(ref stored) => {
                Box::new(Vec::from_iter(stored.read_vector()?.iter().flat_map(|weight| (1.0 + weight).to_le_bytes())))
            }
            Storage::Random { part, seed } => Box::new(synthetic::generate(part, self.shape, seed)),
        };
        Ok(HostMatrix { shape: self.shape, bytes })
    }

    /// Some of the rows. Of a file, only those are mapped.
    pub fn read_rows(&self, rows: Range<usize>) -> Result<HostMatrix> {
        let (shape, start) = (MatrixShape { rows: rows.len(), ..self.shape }, rows.start * self.shape.row_bytes());
        let bytes: Box<dyn AsRef<[u8]>> = match self.storage {
            Storage::File { ref file, offset } => Box::new(file.map(offset + start, shape.file_bytes())?),
            _ => Box::new((*self.read()?.bytes).as_ref()[start..][..shape.file_bytes()].to_vec()),
        };
        Ok(HostMatrix { shape, bytes })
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
