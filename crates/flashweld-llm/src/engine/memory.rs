//! The device memory that a model takes, and would take.

use flashweld::{Device, DeviceKind, PAGE_TOKENS};

use super::{Options, pass::Sizes, scratch::Scratch};
use crate::{Checkpoint, Error, Quantization, Result};

/// The bytes that a session's buffers take on its device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryUse {
    /// The model's, which its sessions share.
    pub weights: usize,
    /// The keys and values, with the pages that are free.
    pub cache: usize,
    /// Activations, logits, page tables and the workspace. With a coded cache, also the 16-bit keys and values of one
    /// layer, which prompt chunks attend to.
    pub scratch: usize,
}

impl Checkpoint {
    /// The memory that a session will take on this kind of device once all its sequences fill the context, found
    /// without reading a weight. The scratch leaves out page tables and the workspace, whose size the kernels choose.
    pub fn memory(
        &self,
        device: DeviceKind,
        quantization: Option<Quantization>,
        options: &Options,
    ) -> Result<MemoryUse> {
        let config = self.config();
        let sizes = Sizes::new(config, device, options)?;
        let rows = sizes.chunk_tokens.min(sizes.context);
        let cache = sizes.cache_for(config, sizes.sequences * sizes.context.next_multiple_of(PAGE_TOKENS));
        let activations = Scratch::lengths(config, rows.max(sizes.sequences), sizes.sequences).iter().sum::<usize>();
        Ok(MemoryUse {
            weights: self.shapes(quantization).bytes(config),
            cache: cache.page_bytes(),
            scratch: activations * size_of::<f32>() + cache.chunk_bytes(rows),
        })
    }
}

/// Refuses to go on if the device says that it lacks the room. The CPU's allocations would succeed all the same, and
/// the process be killed when it used them.
pub(super) fn require_free(device: &Device, what: &'static str, needed: usize, remedy: &'static str) -> Result<()> {
    match device.free_bytes() {
        Some(free) if free < needed => Err(Error::TooLarge { what, needed, device: device.to_string(), free, remedy }),
        _ => Ok(()),
    }
}
