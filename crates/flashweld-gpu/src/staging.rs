//! Host memory for uploads. A fresh buffer costs a page fault for every 4 KB, which is slower than the copy itself, so
//! uploads that overlap in time pass theirs on. The last one frees them all.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use flashweld_core::{Error, Result};

type Spares = Mutex<Vec<Vec<u8>>>;

#[derive(Default)]
pub(crate) struct Staging(Mutex<Weak<Spares>>);

impl Staging {
    /// Lends `bytes` zeros.
    pub fn with_zeros(&self, bytes: usize, body: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        let spares = {
            let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let spares = shared.upgrade().unwrap_or_default();
            *shared = Arc::downgrade(&spares);
            spares
        };
        let lock = || spares.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = lock().pop();
        let mut buffer = match spare.filter(|spare| spare.len() >= bytes) {
            Some(mut spare) => {
                spare[..bytes].fill(0);
                spare
            }
            None => bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::OutOfMemory {
                device: "the host".into(),
                requested: bytes,
                free: None,
            })?,
        };
        let result = body(&mut buffer[..bytes]);
        lock().push(buffer);
        result
    }
}
