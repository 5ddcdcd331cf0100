//! A folder as transformers saves it: `config.json`, and one or more safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use flashweld::WeightType;
use safetensors::SafeTensors;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Checkpoint, FileTensor, OpenFile, impostor, read_config};
use crate::{
    Error, Result,
    error::ensure,
    part::{LayerPart, Naming, Part},
    read_text,
};

const MAX_JSON_BYTES: u64 = 256 << 20;
/// The modules of a multimodal model that text never goes through.
const VISION_MODULES: [&str; 2] = ["vision_tower.", "multi_modal_projector."];

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn open(folder: &Path) -> Result<Checkpoint> {
    let mut config = read_config(folder)?;
    let mut tensors = Vec::new();
    for name in weight_files(folder)? {
        let path = folder.join(&name);
        let reason = format!("has no `{}`: download it (weights in other formats are not read)", name.display());
        ensure!(path.exists(), Error::malformed(folder, reason));
        tensors.extend(read_tensors(&path)?);
    }
    let naming = Naming::Transformers(config.architecture);
    let has = |part: Part| tensors.iter().any(|tensor| tensor.name == part.name(naming));
    config.qkv_bias |= has(Part::Layer(0, LayerPart::QueryBias));
    config.tied &= !has(Part::Output);
    Checkpoint::from_tensors(folder, config, naming, tensors)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let metadata = path.metadata().map_err(Error::io(path))?;
    ensure!(
        metadata.is_file() && metadata.len() <= MAX_JSON_BYTES,
        Error::damaged(path, format!("is not a regular file of at most {MAX_JSON_BYTES} bytes"))
    );
    let text = read_text(path)?;
    serde_json::from_str(&text).map_err(|error| match impostor(text.as_bytes()) {
        Some(found) => Error::malformed(path, found),
        None => Error::malformed(
            path,
            format!("is not the JSON that it should be ({error}): correct it, or download it again"),
        ),
    })
}

/// The safetensors files that a folder should have.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let (single, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
    if folder.join(single).exists() || !index.exists() {
        return Ok([single.into()].into());
    }
    let names = read_json::<ShardIndex>(&index)?.weight_map.into_values().map(PathBuf::from);
    let in_folder = |name: PathBuf| match name.components().collect::<Vec<_>>()[..] {
        [Component::Normal(_)] => Ok(name.clone()),
        _ => Err(Error::damaged(&index, format!("names `{}`, which is outside its folder", name.display()))),
    };
    names.map(in_folder).collect()
}

fn read_tensors(path: &Path) -> Result<Vec<FileTensor>> {
    let file = OpenFile::open(path)?;
    let map = file.map_all()?;
    let (header_bytes, metadata) = SafeTensors::read_metadata(&map).map_err(|error| match impostor(&map) {
        Some(found) => Error::malformed(path, found),
        None => Error::damaged(path, format!("is truncated, or is not a safetensors file ({error})")),
    })?;
    let describe = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        Some(FileTensor {
            name: text_model_name(&name)?,
            weight_type: info.dtype.to_string().parse::<WeightType>().map_err(|_| info.dtype.to_string()),
            dimensions: info.shape.clone(),
            file: file.clone(),
            offset: size_of::<u64>() + header_bytes + info.data_offsets.0,
        })
    };
    Ok(metadata.tensors().into_iter().filter_map(describe).collect())
}

/// A tensor's name in a checkpoint of the text model alone, unless the text model has no use for it.
fn text_model_name(name: &str) -> Option<String> {
    let inner = name.strip_prefix("model.").unwrap_or(name);
    // Old checkpoints saved RoPE's frequencies, which follow from the config.
    if name.ends_with(".rotary_emb.inv_freq") || VISION_MODULES.iter().any(|module| inner.starts_with(module)) {
        return None;
    }
    Some(name.replacen("language_model.", "", 1))
}
