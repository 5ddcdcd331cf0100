//! Encodes the header of a GGUF file, version 3.

use std::collections::BTreeMap;

use flashweld::WeightType;

use crate::gguf::type_number;

/// Where the data and each tensor start, which is GGUF's default.
pub(crate) const ALIGNMENT: usize = 32;
const VERSION: u32 = 3;

/// A value that metadata can hold.
pub(crate) trait Encode {
    const TYPE: u32;
    fn append_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! encode_numbers {
    ($($type:ty = $number:literal),*) => {$(
        impl Encode for $type {
            const TYPE: u32 = $number;

            fn append_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
encode_numbers!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Encode for bool {
    const TYPE: u32 = 7;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Encode for &str {
    const TYPE: u32 = 8;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).append_to(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl<T: Encode> Encode for Vec<T> {
    const TYPE: u32 = 9;

    fn append_to(&self, bytes: &mut Vec<u8>) {
        T::TYPE.append_to(bytes);
        (self.len() as u64).append_to(bytes);
        self.iter().for_each(|element| element.append_to(bytes));
    }
}

/// Each key's type and value, encoded.
#[derive(Default)]
pub(crate) struct Metadata(pub BTreeMap<String, Vec<u8>>);

/// A tensor as the header describes it.
pub(crate) struct Entry {
    pub name: String,
    /// Outermost first.
    pub dimensions: Vec<usize>,
    pub weight_type: WeightType,
    /// From the start of the data.
    pub offset: usize,
}

impl Metadata {
    pub fn set<T: Encode>(&mut self, key: &str, value: T) {
        let mut bytes = Vec::new();
        T::TYPE.append_to(&mut bytes);
        value.append_to(&mut bytes);
        self.0.insert(key.into(), bytes);
    }

    /// All that comes before the data.
    pub fn header(&self, tensors: &[Entry]) -> Vec<u8> {
        let mut bytes = b"GGUF".to_vec();
        VERSION.append_to(&mut bytes);
        [tensors.len(), self.0.len()].iter().for_each(|&count| (count as u64).append_to(&mut bytes));
        // Programs that read only the start of a file want the short values there.
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_by_key(|(key, _)| (!key.starts_with("general."), key.starts_with("tokenizer.")));
        for (key, value) in entries {
            key.as_str().append_to(&mut bytes);
            bytes.extend(value);
        }
        for Entry { name, dimensions, weight_type, offset } in tensors {
            name.as_str().append_to(&mut bytes);
            (dimensions.len() as u32).append_to(&mut bytes);
            dimensions.iter().rev().for_each(|&extent| (extent as u64).append_to(&mut bytes));
            type_number(*weight_type).append_to(&mut bytes);
            (*offset as u64).append_to(&mut bytes);
        }
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes
    }
}
