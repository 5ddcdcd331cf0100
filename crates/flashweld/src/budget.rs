//! A limit on the memory that a device's buffers take together.

use std::{
    any::Any,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use flashweld_core::backend::Memory;

use crate::{Device, Error, Result};

pub(crate) struct Budget {
    limit: usize,
    /// Each allocation with its bytes. It counts until it is freed, which a graph may put off past its buffer's end.
    charges: Mutex<Vec<Charge>>,
}

type Charge = (Weak<dyn Any + Send + Sync>, usize);

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, charges: Mutex::default() }
    }

    pub fn free_bytes(&self) -> usize {
        self.settle().1
    }

    /// Calls `allocate` if its `bytes` are within the limit.
    pub fn charge(
        &self,
        device: &Device,
        bytes: usize,
        allocate: impl FnOnce() -> Result<Arc<dyn Memory>>,
    ) -> Result<Arc<dyn Memory>> {
        let (mut charges, free) = self.settle();
        if bytes > free {
            return Err(Error::OutOfMemory { device: device.to_string(), requested: bytes, free: Some(free) });
        }
        // This holds the bytes meanwhile, so that other threads need not wait for an upload.
        let deposit = Arc::new(());
        charges.push((Arc::<()>::downgrade(&deposit), bytes));
        drop(charges);

        let memory = allocate()?;
        let (mut charges, _) = self.settle();
        charges.push((Arc::<dyn Memory>::downgrade(&memory), bytes));
        drop(deposit);
        Ok(memory)
    }

    /// The charges that still count, and the bytes that they leave.
    fn settle(&self) -> (MutexGuard<'_, Vec<Charge>>, usize) {
        let mut charges = self.charges.lock().unwrap_or_else(PoisonError::into_inner);
        charges.retain(|(memory, _)| memory.strong_count() > 0);
        let free = self.limit - charges.iter().map(|(_, bytes)| bytes).sum::<usize>();
        (charges, free)
    }
}
