//! A graphics driver lowers the clock of a GPU that has rested, and takes a while under load to raise it again.

use std::time::{Duration, Instant};

use flashweld::DeviceKind;

/// After a pause this long, the clock may have dropped.
pub const REST: Duration = Duration::from_millis(250);
const WAKING: Duration = Duration::from_secs(1);

/// Repeats `work` until the clock is up, on the devices that need it.
pub fn wake<T, E>(kind: DeviceKind, mut work: impl FnMut() -> Result<T, E>) -> Result<(), E> {
    let start = Instant::now();
    while matches!(kind, DeviceKind::Vulkan | DeviceKind::Metal) && start.elapsed() < WAKING {
        work()?;
    }
    Ok(())
}
