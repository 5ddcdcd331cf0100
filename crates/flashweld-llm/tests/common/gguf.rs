//! A GGUF writer.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use flashweld::WeightType;

use super::Tensor;

/// A value that metadata can hold.
pub trait Metadata {
    const TYPE: u32;
    fn encode(&self) -> Vec<u8>;
}

macro_rules! metadata {
    ($type:ty, $number:literal, $encode:expr) => {
        impl Metadata for $type {
            const TYPE: u32 = $number;

            fn encode(&self) -> Vec<u8> {
                $encode(*self).into()
            }
        }
    };
}
metadata!(u16, 2, u16::to_le_bytes);
metadata!(u32, 4, u32::to_le_bytes);
metadata!(f32, 6, f32::to_le_bytes);
metadata!(bool, 7, |flag| [u8::from(flag)]);
metadata!(&str, 8, |text: &str| [&text.len().encode(), text.as_bytes()].concat());
metadata!(usize, 10, |count| (count as u64).to_le_bytes());

impl<T: Metadata> Metadata for Vec<T> {
    const TYPE: u32 = 9;

    fn encode(&self) -> Vec<u8> {
        [T::TYPE.encode(), self.len().encode()].into_iter().chain(self.iter().map(T::encode)).flatten().collect()
    }
}

#[derive(Clone, Default)]
pub struct Gguf {
    pub values: BTreeMap<String, Vec<u8>>,
    pub tensors: BTreeMap<String, Tensor>,
    alignment: Option<usize>,
}

impl Gguf {
    pub fn set<T: Metadata>(&mut self, key: &str, value: T) -> &mut Self {
        self.values.insert(key.into(), [T::TYPE.encode(), value.encode()].concat());
        self
    }

    pub fn align(&mut self, alignment: u32) {
        self.set("general.alignment", alignment).alignment = Some(alignment as usize);
    }

    pub fn header(&self) -> Vec<u8> {
        let mut fields = vec![b"GGUF".into(), 3u32.encode(), self.tensors.len().encode(), self.values.len().encode()];
        fields.extend(self.values.iter().flat_map(|(key, value)| [key.as_str().encode(), value.clone()]));
        let mut offset = 0;
        for (name, Tensor { dimensions, weight_type, bytes }) in &self.tensors {
            fields.extend([name.as_str().encode(), (dimensions.len() as u32).encode()]);
            fields.extend(dimensions.iter().rev().map(usize::encode));
            fields.extend([type_number(*weight_type).encode(), offset.encode()]);
            offset = self.padded(offset + bytes.len());
        }
        fields.concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.header();
        for tensor in self.tensors.values() {
            // Padding that is read as a float is NaN.
            bytes.resize(self.padded(bytes.len()), 0xFF);
            bytes.extend(&tensor.bytes);
        }
        bytes
    }

    pub fn save(&self, path: &Path) -> PathBuf {
        std::fs::write(path, self.bytes()).unwrap();
        path.into()
    }

    fn padded(&self, len: usize) -> usize {
        len.next_multiple_of(self.alignment.unwrap_or(32))
    }
}

fn type_number(weight_type: WeightType) -> u32 {
    match weight_type {
        WeightType::F32 => 0,
        WeightType::F16 => 1,
        WeightType::Q4_0 => 2,
        WeightType::Q4_1 => 3,
        WeightType::Q5_0 => 6,
        WeightType::Q5_1 => 7,
        WeightType::Q8_0 => 8,
        WeightType::Q2_K => 10,
        WeightType::Q3_K => 11,
        WeightType::Q4_K => 12,
        WeightType::Q5_K => 13,
        WeightType::Q6_K => 14,
        WeightType::IQ4_NL => 20,
        WeightType::IQ4_XS => 23,
        WeightType::BF16 => 30,
        WeightType::MXFP4 => 39,
    }
}
