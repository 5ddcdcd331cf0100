//! Signals that a command handles itself.

use std::{
    ffi::c_int,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, Result};
use signal_hook::flag;

/// A flag that any of `signals` sets. One that finds it set ends the process as usual, so a stuck command can be left.
pub fn catch_once(signals: &[c_int]) -> Result<Arc<AtomicBool>> {
    let caught = Arc::new(AtomicBool::new(false));
    for &signal in signals {
        flag::register_conditional_default(signal, caught.clone())
            .and_then(|_| flag::register(signal, caught.clone()))
            .with_context(|| format!("cannot handle signal {signal}"))?;
    }
    Ok(caught)
}
