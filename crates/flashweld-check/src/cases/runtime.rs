//! What only a real device can show of the runtime: borrowed handles, threads, and running out of memory.

use std::{panic::resume_unwind, thread};

use flashweld::{Buffer, Device, DeviceKind, Error, Matmul, MatrixShape, Plan, RmsNorm, Stream, WeightType};

use super::{EPSILON, NORMED, matmul};
use crate::{Case, Failure, Rig, reference};

const NORM: RmsNorm = RmsNorm::new(1, 100, EPSILON);

pub(super) fn cases() -> Vec<Case> {
    let shared = Matmul { input: NORMED, ..Matmul::new(MatrixShape::new(WeightType::Q4_0, 100, 576), 5) };
    vec![
        Case::new("runtime: one plan on several threads", move |device| shared.plan(device), check_shared),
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

/// Each thread has a stream and data of its own.
fn check_shared(rig: &mut Rig, plan: &Plan<Matmul>) -> Result<(), Failure> {
    const THREADS: usize = 4;
    const ROUNDS: usize = 8;
    let device = rig.device();
    let work = |seed: usize| {
        let mut rig = Rig::new(device, seed as u64)?;
        (0..ROUNDS).try_for_each(|_| matmul::check_random(&mut rig, plan))
    };
    thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|seed| scope.spawn(move || work(seed)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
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
