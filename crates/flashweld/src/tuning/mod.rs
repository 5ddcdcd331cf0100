//! The kernels that timing found to be faster than the defaults.
//!
//! A store is a text file: a line with flashweld's version and the device, then a line for each projection, with a tab
//! before its kernel. It needs no checksum, since a kernel is only taken if the device offers it for that projection.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use flashweld_core::cache;

use crate::{DeviceInfo, Epilogue, InputForm, MatmulKernel, Projection};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The file that holds the winners for one model of device and this version of flashweld, which `flashweld tune` fills.
/// A store that is missing, damaged or written for anything else counts as empty.
#[derive(Debug, Clone)]
pub struct TuningStore {
    path: PathBuf,
    header: String,
}

/// What a store held when it was read.
#[derive(Default)]
pub(crate) struct Winners(BTreeMap<String, MatmulKernel>);

impl TuningStore {
    /// The store in `$FLASHWELD_CACHE`, or else in the user's cache folder if there is one.
    pub fn for_user(device: &DeviceInfo) -> Option<Self> {
        Some(Self::in_folder(&cache::folder()?.join("tuning"), device))
    }

    /// The store in another folder, for [`crate::Device::tuned_by`].
    pub fn in_folder(folder: &Path, device: &DeviceInfo) -> Self {
        let name = device.to_string().to_lowercase();
        let words: Vec<&str> =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let path = folder.join(format!("{}-{VERSION}.txt", words.join("-")));
        Self { path, header: format!("flashweld {VERSION} on {device}\n") }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Records the kernel that each descriptor names, and keeps the other entries. [`MatmulKernel::Auto`] removes an
    /// entry. Devices that are already open do not see the change.
    pub fn update(&self, descriptors: impl IntoIterator<Item = impl Into<Projection>>) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // Without it, one of two updates at the same time would be lost.
        let lock = File::create(self.path.with_extension("lock"))?;
        lock.lock()?;
        let Winners(mut winners) = self.read();
        for projection in descriptors.into_iter().map(Into::into) {
            match projection.kernel {
                MatmulKernel::Auto => winners.remove(&key(&projection)),
                kernel => winners.insert(key(&projection), kernel),
            };
        }
        let lines: String = winners.iter().map(|(key, kernel)| format!("{key}\t{kernel}\n")).collect();
        cache::replace(&self.path, format!("{}{lines}", self.header).as_bytes())
    }

    pub(crate) fn read(&self) -> Winners {
        let entry = |line: &str| {
            let (key, kernel) = line.strip_suffix('\n')?.split_once('\t')?;
            Some((key.to_owned(), kernel.parse().ok()?))
        };
        let entries = |text: String| text.strip_prefix(&self.header)?.split_inclusive('\n').map(entry).collect();
        Winners(fs::read_to_string(&self.path).ok().and_then(entries).unwrap_or_default())
    }
}

impl Winners {
    pub fn get(&self, projection: &Projection) -> Option<MatmulKernel> {
        self.0.get(&key(projection)).copied()
    }
}

/// What decides which kernel is the fastest. The norm's epsilon and the details of an epilogue do not.
fn key(projection: &Projection) -> String {
    let matrices: Vec<String> = projection.matrices.iter().map(ToString::to_string).collect();
    let input = match projection.input {
        InputForm::Float => "float",
        InputForm::Normed { .. } => "normed",
        InputForm::Quantized => "quantized",
    };
    let epilogue = match projection.epilogue {
        Epilogue::Store => "store",
        Epilogue::Add => "add",
        Epilogue::Gate(_) => "gate",
        Epilogue::Qkv(_) => "qkv",
    };
    format!("{}, {input}, {epilogue}, n={}", matrices.join(" + "), projection.tokens)
}
