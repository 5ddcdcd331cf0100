//! Reads the header of a GGUF file. Every length is checked against the file, and values are decoded on demand.

use std::{collections::HashMap, path::Path, sync::Arc};

use flashweld::WeightType;
use memmap2::Mmap;

use crate::{
    Error, Result,
    checkpoint::{FileTensor, OpenFile, impostor},
    error::ensure,
};

/// The most metadata keys, and the most tensors, in a file.
const MAX_ENTRIES: usize = 1 << 16;
/// The most elements in a metadata array.
const MAX_ELEMENTS: usize = 1 << 22;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;

/// ggml's names for its tensor types, by number. Retired numbers have none.
const TYPE_NAMES: &str = "F32,F16,Q4_0,Q4_1,,,Q5_0,Q5_1,Q8_0,Q8_1,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,Q8_K,IQ2_XXS,IQ2_XS,\
    IQ3_XXS,IQ1_S,IQ4_NL,IQ3_S,IQ2_S,IQ4_XS,I8,I16,I32,I64,F64,IQ1_M,BF16,,,,TQ1_0,TQ2_0,,,,MXFP4,NVFP4,Q1_0,Q2_0";

/// ggml's number for a type.
pub(crate) fn type_number(weight_type: WeightType) -> u32 {
    let name = weight_type.to_string();
    TYPE_NAMES.split(',').position(|each| each == name).expect("every weight type is one of ggml's") as u32
}

/// An open GGUF file.
pub(crate) struct Gguf {
    file: Arc<OpenFile>,
    map: Mmap,
    /// Where each key's type and value start.
    values: HashMap<String, usize>,
    pub tensors: Vec<FileTensor>,
}

/// A metadata value.
#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(&'a [u8]),
    Array { element_type: u32, len: usize, start: usize },
}

/// A type that metadata can be read as.
pub(crate) trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;
    fn from_value(value: Value<'a>) -> Option<Self>;
}

macro_rules! from_value {
    ($type:ty, $expected:literal, $variant:ident, $convert:expr) => {
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: Value<'a>) -> Option<Self> {
                if let Value::$variant(inner) = value { $convert(inner) } else { None }
            }
        }
    };
}
from_value!(usize, "a count", Integer, |count| usize::try_from(count).ok());
from_value!(u32, "a 32-bit id", Integer, |id| u32::try_from(id).ok());
from_value!(f64, "a float", Float, Some);
from_value!(bool, "true or false", Bool, Some);
from_value!(&'a str, "UTF-8 text", Text, |bytes| str::from_utf8(bytes).ok());

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        let file = OpenFile::open(path)?;
        let map = file.map_all()?;
        let mut reader = Reader { path, bytes: &map, at: 0 };
        reader.signature()?;
        let (tensor_count, key_count) = (reader.count("tensors", MAX_ENTRIES)?, reader.count("keys", MAX_ENTRIES)?);

        let mut values = HashMap::new();
        for _ in 0..key_count {
            let key = reader.name()?;
            ensure!(!values.contains_key(&key), Error::damaged(path, format!("has the key `{key}` twice")));
            values.insert(key, reader.at);
            reader.skip_value()?;
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor(&file)).collect::<Result<_>>()?;
        let header_end = reader.at;

        let mut gguf = Self { file, map, values, tensors };
        let alignment = gguf.get::<u32>("general.alignment")?.map_or(DEFAULT_ALIGNMENT, |bytes| bytes as usize);
        ensure!(
            alignment.is_power_of_two(),
            Error::damaged(path, format!("`general.alignment` is {alignment}, which is no power of two"))
        );
        for tensor in &mut gguf.tensors {
            ensure!(
                tensor.offset.is_multiple_of(alignment),
                Error::damaged(path, format!("`{}` has the misaligned offset {}", tensor.name, tensor.offset))
            );
            tensor.offset = tensor.offset.saturating_add(header_end.next_multiple_of(alignment));
        }
        Ok(gguf)
    }

    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// The value of a key, if the file has it.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.value(key)?.map(|value| self.convert(key, value)).transpose()
    }

    /// Whether a key holds an array.
    pub fn has_array(&self, key: &str) -> Result<bool> {
        Ok(matches!(self.value(key)?, Some(Value::Array { .. })))
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn array<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Vec<T>> {
        let Value::Array { element_type, len, start } = self.value(key)?.ok_or_else(|| self.missing(key))? else {
            return Err(Error::damaged(self.path(), format!("`{key}` must be an array")));
        };
        let mut reader = self.reader(start);
        (0..len).map(|_| self.convert(key, reader.scalar(element_type)?)).collect()
    }

    /// Each key, with the bytes of its type and value.
    pub fn encoded_values(&self) -> Result<Vec<(&str, &[u8])>> {
        let bytes = |start| {
            let mut reader = self.reader(start);
            reader.skip_value().map(|()| &self.map[start..reader.at])
        };
        self.values.iter().map(|(key, &start)| Ok((key.as_str(), bytes(start)?))).collect()
    }

    fn value(&self, key: &str) -> Result<Option<Value<'_>>> {
        self.values.get(key).map(|&at| self.reader(at).value()).transpose()
    }

    fn convert<'a, T: FromValue<'a>>(&self, key: &str, value: Value<'a>) -> Result<T> {
        T::from_value(value).ok_or_else(|| Error::damaged(self.path(), format!("`{key}` must hold {}", T::EXPECTED)))
    }

    fn missing(&self, key: &str) -> Error {
        Error::damaged(self.path(), format!("has no `{key}` in its metadata"))
    }

    fn reader(&self, at: usize) -> Reader<'_> {
        Reader { path: self.path(), bytes: &self.map, at }
    }
}

struct Reader<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn signature(&mut self) -> Result<()> {
        if !self.bytes.starts_with(b"GGUF") {
            let found =
                impostor(self.bytes).unwrap_or("does not start with `GGUF`: give a GGUF file or a model's folder");
            return Err(Error::malformed(self.path, format!("is not a GGUF file; it {found}")));
        }
        self.at = 4;
        let refuse =
            |feature: String| Error::unsupported_but(self.path, feature, "use a little-endian file of version 2 or 3");
        match self.word()? {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => Err(refuse("big-endian GGUF".into())),
            version => Err(refuse(format!("GGUF version {version}"))),
        }
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..len).ok_or_else(|| {
            let (at, size) = (self.at, self.bytes.len());
            let reason = format!("is truncated or damaged: its header needs {len} bytes at byte {at} of {size}");
            Error::damaged(self.path, reason)
        })?;
        self.at += len;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    fn word(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.fixed().map(|bytes| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }

    fn count(&mut self, of: &str, limit: usize) -> Result<usize> {
        let count = self.size()?;
        ensure!(count <= limit, Error::damaged(self.path, format!("claims {count} {of}, and the limit is {limit}")));
        Ok(count)
    }

    fn name(&mut self) -> Result<String> {
        let len = self.count("bytes in a name", MAX_ENTRIES)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    /// Reads a value. After an array, the reader is at its first element.
    fn value(&mut self) -> Result<Value<'a>> {
        const ARRAY: u32 = 9;
        match self.word()? {
            ARRAY => {
                let (element_type, len) = (self.word()?, self.count("elements in an array", MAX_ELEMENTS)?);
                ensure!(element_type != ARRAY, Error::unsupported(self.path, "an array of arrays"));
                Ok(Value::Array { element_type, len, start: self.at })
            }
            value_type => self.scalar(value_type),
        }
    }

    fn skip_value(&mut self) -> Result<()> {
        match self.value()? {
            Value::Array { element_type, len, .. } => (0..len).try_for_each(|_| self.scalar(element_type).map(drop)),
            _ => Ok(()),
        }
    }

    fn scalar(&mut self, value_type: u32) -> Result<Value<'a>> {
        Ok(match value_type {
            0 => Value::Integer(u8::from_le_bytes(self.fixed()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.fixed()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.fixed()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.fixed()?).into()),
            4 => Value::Integer(self.word()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.fixed()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.fixed()?).into()),
            7 => Value::Bool(self.fixed()? != [0]),
            8 => Value::Text(self.size().and_then(|len| self.take(len))?),
            10 => Value::Integer(u64::from_le_bytes(self.fixed()?).into()),
            11 => Value::Integer(i64::from_le_bytes(self.fixed()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.fixed()?)),
            _ => return Err(Error::damaged(self.path, format!("has metadata of the unknown type {value_type}"))),
        })
    }

    /// Reads a tensor's description. Its offset counts from the start of the data.
    fn tensor(&mut self, file: &Arc<OpenFile>) -> Result<FileTensor> {
        let (name, rank) = (self.name()?, self.word()?);
        ensure!(rank <= MAX_DIMENSIONS, Error::damaged(self.path, format!("`{name}` has {rank} dimensions")));
        let mut dimensions = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        dimensions.reverse();
        let number = self.word()?;
        let weight_type = match TYPE_NAMES.split(',').nth(number as usize) {
            Some("") | None => Err(format!("number {number}")),
            Some(type_name) => type_name.parse::<WeightType>().map_err(|_| type_name.to_owned()),
        };
        Ok(FileTensor { name, weight_type, dimensions, file: file.clone(), offset: self.size()? })
    }
}
