//! The options that choose a device.

use std::num::NonZeroUsize;

use anstream::eprintln;
use flashweld::{Device, DeviceKind};

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct Options {
    /// Where to run. `auto` takes a GPU through CUDA, or else through Metal or Vulkan, and otherwise the CPU.
    #[arg(long, global = true, value_enum, default_value_t = Choice::Auto)]
    device: Choice,
    /// The CPU's threads [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Ignore the kernels that `flashweld tune` stored.
    #[arg(long, global = true)]
    untuned: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Choice {
    Auto,
    Cpu,
    Cuda,
    Vulkan,
    Metal,
}

impl Options {
    /// Opens the device, and says on stderr which it is.
    pub fn open(&self) -> flashweld::Result<Device> {
        let open = |kind| Device::open(kind, self.threads);
        let device = match self.device {
            Choice::Auto => {
                let selection = Device::auto(self.threads)?;
                selection.passed_over.iter().for_each(|reason| eprintln!("passed over a GPU: {reason}"));
                selection.device
            }
            Choice::Cpu => open(DeviceKind::Cpu)?,
            Choice::Cuda => open(DeviceKind::Cuda)?,
            Choice::Vulkan => open(DeviceKind::Vulkan)?,
            Choice::Metal => open(DeviceKind::Metal)?,
        };
        eprintln!("device: {device}");
        Ok(if self.untuned { device.untuned() } else { device })
    }
}
