//! What only a real device can show of the runtime: borrowed handles, and running out of memory.

use flashweld::{Buffer, Device, DeviceKind, Error, Plan, RmsNorm, Stream};

use super::EPSILON;
use crate::{Case, Failure, Rig, reference};

const NORM: RmsNorm = RmsNorm::new(1, 100, EPSILON);

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("runtime: another framework's memory and stream", |device| NORM.plan(device), check_borrowed),
        Case::new("runtime: too much memory is a typed error", |_: &Device| Ok(()), check_out_of_memory),
    ]
}

fn check_borrowed(rig: &mut Rig, plan: &Plan<RmsNorm>) -> Result<(), Failure> {
    let device = rig.device().clone();
    let stream = match device.info().kind {
        // SAFETY: the default stream always exists.
        DeviceKind::Cuda => unsafe { Stream::from_raw(&device, 0) }?,
        DeviceKind::Cpu => device.stream()?,
        // SAFETY: a device without addresses refuses, and the buffer would be empty and unused if it did not.
        DeviceKind::Vulkan | DeviceKind::Metal => match unsafe { Buffer::<f32>::from_raw(&device, 0, 0) } {
            Err(Error::Descriptor { .. }) => return Ok(()),
            _ => return Err(Failure::Mismatch("a device without addresses took one".into())),
        },
    };
    let (input, norm) = (rig.random.bells(NORM.width), rig.random.bells(NORM.width));
    let (owner, weights) = (Buffer::from_slice(&device, &input)?, rig.upload(&norm)?);
    // SAFETY: `owner` outlives both the buffer and the work, and is only read.
    let borrowed = unsafe { Buffer::<f32>::from_raw(&device, owner.address(), owner.len()) }?;
    let mut output = rig.output(NORM.width)?;
    rig.stream.synchronize()?;
    plan.run(&stream, borrowed.view(), weights.view(), output.view_mut())?;
    stream.synchronize()?;
    drop(borrowed);
    rig.expect("output", &output, &reference::rms_norm(&input, &norm, EPSILON))?;
    if stream.to_vec(owner.view())? != input {
        return Err(Failure::Mismatch("dropping a borrowed buffer changed its owner's memory".into()));
    }
    Ok(())
}

fn check_out_of_memory(rig: &mut Rig, (): &()) -> Result<(), Failure> {
    const BYTES: usize = 1 << 60;
    match Buffer::<u8>::zeros(rig.device(), BYTES) {
        Err(Error::OutOfMemory { requested: BYTES, .. }) => Ok(()),
        other => {
            Err(Failure::Mismatch(format!("allocating {BYTES} bytes gave {:?}", other.map(|buffer| buffer.len()))))
        }
    }
}
