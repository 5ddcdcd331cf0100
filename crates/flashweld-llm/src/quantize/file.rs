//! Quantizes a whole model into a GGUF file, a few rows at a time on each core.

use std::{
    collections::BTreeMap,
    fs,
    ops::{ControlFlow, Range},
    path::{Path, PathBuf},
};

use flashweld::{MatrixShape, WeightType};
use rayon::prelude::*;

use super::{
    Quantization, metadata,
    output::{Output, require_apart},
    quantize, to_floats,
};
use crate::{
    Checkpoint, Error, Progress, Result, Tokenizer,
    checkpoint::{ROPE_FACTORS, Tensor},
    error::ensure,
    gguf::Gguf,
    gguf_writer::{ALIGNMENT, Entry, Metadata},
    part::{LayerPart, Naming, Part},
};

/// The version of ggml's block formats.
const QUANTIZATION_VERSION: u32 = 2;
/// About the weights that a core holds at once.
const SLAB_WEIGHTS: usize = 1 << 20;
/// The slabs for each core between two reports of progress.
const ROUND_SLABS: usize = 16;

/// What [`quantize_model`] wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Quantized {
    /// The length of the file.
    pub bytes: usize,
    /// The weights in its matrices.
    pub weights: usize,
    /// How many matrices have each type, by its name.
    pub types: BTreeMap<String, usize>,
    /// The matrices whose rows were no whole number of the blocks that the mix wants.
    pub too_narrow: usize,
    /// The matrices that were quantized already.
    pub already_quantized: usize,
}

/// One tensor on its way into the file.
struct Conversion<'a> {
    name: String,
    source: &'a Tensor,
    shape: MatrixShape,
    is_vector: bool,
    /// The outputs of a head, if GGUF pairs them otherwise than the source does.
    interleaved_head: Option<usize>,
    offset: usize,
}

/// Writes a GGUF file or a folder of transformers as one GGUF file that llama.cpp runs too. `output` appears only once it
/// is whole, and cannot be a file of the source. `report` can cancel the work by breaking.
pub fn quantize_model(
    source: &Path,
    output: &Path,
    mix: Quantization,
    report: &mut dyn FnMut(Progress<'_>) -> ControlFlow<()>,
) -> Result<Quantized> {
    let checkpoint = Checkpoint::open(source)?;
    require_apart(output, input_files(&checkpoint)?)?;
    let tokenizer = source.is_dir().then(|| Tokenizer::open(source)).transpose()?;
    let mut metadata = match &tokenizer {
        Some(tokenizer) => describe_folder(&checkpoint, tokenizer)?,
        None => metadata::copied(&Gguf::open_first_shard(source)?)?,
    };
    metadata.set("general.file_type", mix.file_type);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);

    let factors = metadata::rope_factors(checkpoint.config());
    let mut first_bytes = Vec::from_iter(factors.iter().flatten().flat_map(|factor| factor.to_le_bytes()));
    let (conversions, mut summary) = plan(&checkpoint, mix, first_bytes.len());
    let factors = factors.map(|factors| Entry {
        name: ROPE_FACTORS.into(),
        dimensions: vec![factors.len()],
        weight_type: WeightType::F32,
        offset: 0,
    });
    let mut header =
        metadata.header(&factors.into_iter().chain(conversions.iter().map(Conversion::entry)).collect::<Vec<_>>());
    let data_start = header.len();
    summary.bytes += data_start;
    header.append(&mut first_bytes);

    let file = Output::create(output, summary.bytes)?;
    file.write_at(0, &header)?;
    if let Some(tokenizer) = tokenizer {
        metadata::require_same_scale(&checkpoint, file.partial_path())?;
        tokenizer.require_same_in(file.partial_path(), source)?;
    }

    let slabs: Vec<_> = conversions.iter().flat_map(|each| each.slabs().map(move |rows| (each, rows))).collect();
    let total = conversions.iter().map(|each| each.source.shape.file_bytes() as u64).sum();
    let mut progress = Progress { task: "quantizing", done: 0, total };
    for round in slabs.chunks(ROUND_SLABS * rayon::current_num_threads()) {
        round.par_iter().try_for_each(|(each, rows)| {
            let bytes = each.convert(rows.clone()).map_err(|error| match error {
                Error::Request(reason) => Error::damaged(source, format!("`{}`: {reason}", each.name)),
                other => other,
            })?;
            file.write_at(data_start + each.offset + rows.start * each.shape.row_bytes(), &bytes)
        })?;
        progress.done +=
            round.iter().map(|(each, rows)| (rows.len() * each.source.shape.row_bytes()) as u64).sum::<u64>();
        ensure!(report(progress).is_continue(), Error::Request("interrupted, so nothing was written".into()));
    }
    file.finish().map(|()| summary)
}

/// Every file of a folder, or each shard of a GGUF file. Other GGUF files in a folder are earlier results.
fn input_files(checkpoint: &Checkpoint) -> Result<Vec<PathBuf>> {
    let path = &checkpoint.path;
    if !path.is_dir() {
        return Gguf::open_first_shard(path)?.shard_paths();
    }
    let files = fs::read_dir(path).map_err(Error::io(path))?.flatten().map(|entry| entry.path());
    Ok(files.filter(|file| file.extension().is_none_or(|extension| extension != "gguf")).collect())
}

fn describe_folder(checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<Metadata> {
    let mut metadata = metadata::described(checkpoint.config());
    tokenizer.describe(checkpoint.config().vocabulary, &mut metadata, &checkpoint.path)?;
    Ok(metadata)
}

/// Chooses each tensor's type, and its place in the data after `taken` bytes. The summary's bytes are the data's.
fn plan(checkpoint: &Checkpoint, mix: Quantization, taken: usize) -> (Vec<Conversion<'_>>, Quantized) {
    use LayerPart::*;
    let config = checkpoint.config();
    let mut summary = Quantized { bytes: taken.next_multiple_of(ALIGNMENT), ..Quantized::default() };
    let plan_part = |part: Part| {
        let (source, is_vector) = (checkpoint.tensor(part), part.dimensions(config).len() == 1);
        let weight_type = match mix.matrix_type(part, source.shape, config) {
            _ if is_vector => WeightType::F32,
            chosen if chosen.is_quantized() => chosen,
            _ => WeightType::F16,
        };
        let (shape, offset) = (MatrixShape { weight_type, ..source.shape }, summary.bytes);
        summary.bytes += shape.file_bytes().next_multiple_of(ALIGNMENT);
        if !is_vector {
            summary.weights += shape.rows * shape.columns;
            *summary.types.entry(weight_type.to_string()).or_default() += 1;
            summary.too_narrow += usize::from(!shape.columns.is_multiple_of(mix.wanted(part, config).block_weights()));
            summary.already_quantized += usize::from(source.shape.weight_type.is_quantized());
        }
        let is_rotated = matches!(part, Part::Layer(_, Query | Key | QueryBias | KeyBias));
        let is_interleaved = is_rotated && config.rope.pairing != config.architecture.gguf_pairing;
        let interleaved_head = is_interleaved.then_some(config.heads.dim);
        Conversion { name: part.name(Naming::Gguf), source, shape, is_vector, interleaved_head, offset }
    };
    (Part::all(config).map(plan_part).collect(), summary)
}

impl Conversion<'_> {
    fn entry(&self) -> Entry {
        let MatrixShape { weight_type, rows, columns } = self.shape;
        let dimensions = if self.is_vector { vec![columns] } else { vec![rows, columns] };
        Entry { name: self.name.clone(), dimensions, weight_type, offset: self.offset }
    }

    /// Cuts the rows into runs of whole heads.
    fn slabs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let MatrixShape { rows, columns, .. } = self.shape;
        let step = SLAB_WEIGHTS.div_ceil(columns).next_multiple_of(self.interleaved_head.unwrap_or(1));
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    fn convert(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let stored = self.source.read_rows(rows)?;
        let (bytes, output_bytes) = if self.is_vector {
            (to_floats(stored.matrix()?)?.into_iter().flat_map(f32::to_le_bytes).collect(), size_of::<f32>())
        } else if stored.shape.weight_type == self.shape.weight_type {
            ((*stored.bytes).as_ref().to_vec(), self.shape.row_bytes())
        } else {
            (quantize(stored.matrix()?, self.shape.weight_type)?, self.shape.row_bytes())
        };
        let Some(dim) = self.interleaved_head else { return Ok(bytes) };
        let halves = bytes.chunks(dim * output_bytes).map(|head| head.split_at(head.len() / 2));
        let pairs = halves.flat_map(|(first, second)| first.chunks(output_bytes).zip(second.chunks(output_bytes)));
        Ok(pairs.flat_map(<[_; 2]>::from).collect::<Vec<_>>().concat())
    }
}
