//! Files of tensors. Each tensor is mapped only while it is read, so a load holds one copy of the model.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use flashweld::{MatrixShape, WeightType};
use memmap2::{Mmap, MmapOptions};

use super::{Storage, Tensor};
use crate::{Error, Result, error::ensure};

pub(crate) struct OpenFile {
    pub path: PathBuf,
    file: File,
    len: usize,
}

/// A tensor as its file describes it, before any check.
pub(crate) struct FileTensor {
    pub name: String,
    /// The type, or its name if no kernel takes it.
    pub weight_type: Result<WeightType, String>,
    /// Outermost first.
    pub dimensions: Vec<usize>,
    pub file: Arc<OpenFile>,
    pub offset: usize,
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let metadata = path.metadata().map_err(Error::io(path))?;
        ensure!(metadata.is_file(), Error::malformed(path, "is not a regular file"));
        let file = File::open(path).map_err(Error::io(path))?;
        Ok(Arc::new(Self { path: path.into(), file, len: metadata.len() as usize }))
    }

    pub fn map_all(&self) -> Result<Mmap> {
        self.map_with(MmapOptions::new().len(self.len))
    }

    /// Maps bytes that are all about to be read.
    pub fn map(&self, offset: usize, len: usize) -> Result<Mmap> {
        self.map_with(MmapOptions::new().offset(offset as u64).len(len).populate())
    }

    fn map_with(&self, options: &MmapOptions) -> Result<Mmap> {
        // SAFETY: the map is only read, and a model file is not rewritten while it is being loaded.
        unsafe { options.map(&self.file) }.map_err(Error::io(&self.path))
    }
}

/// What a failed download may have left in the place of a model's file, with the remedy.
pub(crate) fn impostor(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(256)];
    let text = start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(start).trim_ascii_start();
    Some(match text {
        [] => "is empty: download it again",
        // A binary file may start with this byte too.
        [b'<', ..] if !text.contains(&0) => "is a web page: download the file itself",
        _ if text.starts_with(b"version https://git-lfs") => "is a Git LFS pointer: run `git lfs pull`",
        _ if start.iter().all(|&byte| byte == 0) => "starts with zeros: let its download finish",
        _ => return None,
    })
}

impl FileTensor {
    /// The type, if a kernel takes it.
    pub(super) fn supported_type(&self) -> Result<WeightType> {
        self.weight_type.clone().map_err(|found| {
            let remedy = "use a file in another type, such as Q4_K_M, Q8_0 or BF16";
            Error::unsupported_but(&self.file.path, format!("the type {found} of `{}`", self.name), remedy)
        })
    }

    /// Checks the type, the dimensions, and that the file holds all the bytes.
    pub(super) fn check(self, expected: &[usize]) -> Result<Tensor> {
        let weight_type = self.supported_type()?;
        let Self { name, dimensions, file, offset, .. } = self;
        let wrong = |reason: String| Error::damaged(&file.path, reason);
        ensure!(
            dimensions == expected,
            wrong(format!("`{name}` has the shape {dimensions:?}, but the metadata needs {expected:?}"))
        );
        ensure!(
            expected.len() == 2 || !weight_type.is_quantized(),
            Error::unsupported(&file.path, format!("the type {weight_type} of the vector `{name}`"))
        );
        let shape = as_matrix(weight_type, expected);
        shape.validate("tensor").map_err(|error| wrong(format!("`{name}`: {error}")))?;
        let (end, len) = (offset.saturating_add(shape.file_bytes()), file.len);
        ensure!(end <= len, wrong(format!("is truncated: `{name}` ends at byte {end} of {len}")));
        Ok(Tensor { shape, storage: Storage::File { file, offset } })
    }
}

/// A vector is a matrix of one row.
pub(super) fn as_matrix(weight_type: WeightType, dimensions: &[usize]) -> MatrixShape {
    let (rows, columns) = dimensions.split_at(dimensions.len() - 1);
    MatrixShape::new(weight_type, rows.iter().product(), columns[0])
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;
    use crate::gguf::Gguf;

    /// `tests/data/write_ggml_types.py` writes the file with PyPI's `gguf` package.
    #[test]
    fn each_ggml_type_gives_the_gguf_package_s_floats_or_is_refused_by_name() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/ggml-types.gguf");
        let tensors = Gguf::open(&path).unwrap().tensors.into_iter();
        let read = |tensor: FileTensor| tensor.check(&[1, 512])?.read_vector();
        let rows: HashMap<_, _> = tensors.map(|tensor| (tensor.name.clone(), read(tensor))).collect();
        let mut supported = HashSet::new();
        for (name, row) in &rows {
            let Some(kind) = name.strip_suffix(".blocks") else { continue };
            match row {
                Ok(row) => {
                    assert_eq!(row, rows[&format!("{kind}.floats")].as_ref().unwrap(), "{kind}");
                    supported.insert(kind.parse().unwrap());
                }
                Err(error) => {
                    let cause = format!("the type {kind} of `{name}` is not supported");
                    assert!(error.to_string().contains(&cause), "{error}");
                }
            }
        }
        assert_eq!(supported, HashSet::from(WeightType::ALL));
    }
}
