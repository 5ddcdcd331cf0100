//! What only a test within the crate can see or do. The device is lost at the end, so this is the one test that opens it.

use flashweld_core::{
    backend::Call,
    operand::{Operands, Role, Span},
};

use super::*;

#[test]
fn calls_and_their_readback_are_one_submission_and_a_lost_device_is_an_error() {
    let device = open(DeviceKind::Vulkan).expect("`scripts/test` sets up a software adapter");
    let (stream, queue) = (&Adapter::open(DeviceKind::Vulkan).unwrap().stream, device.queue().unwrap());
    let fill = &mut |bytes: &mut [u8]| bytemuck::cast_slice_mut(bytes).fill(2.0f32);
    let [input, norm, output] =
        [(); 3].map(|()| Span { memory: device.upload(64, fill).unwrap(), offset: 0, bytes: 64 });
    let mut operands = Operands::default();
    for (role, span) in [(Role::Input, input), (Role::Norm, norm), (Role::Output, output.clone())] {
        operands.set(role, span);
    }
    let kernel = device.plan(&Op::RmsNorm { tokens: 1, width: 16, epsilon: 1e-12, residual: true }).unwrap();
    let (calls, mut mailbox) = (vec![Call { kernel, operands }; 500], device.mailbox(64).unwrap().unwrap());
    // SAFETY: the spans are this device's, and as long as the op and the mailbox need.
    let step = |mailbox: &mut dyn Mailbox| unsafe { queue.run(&calls).and_then(|()| queue.post(&output, mailbox)) };

    let before = stream.submissions();
    step(&mut *mailbox).unwrap();
    let sums: Vec<f32> = bytemuck::pod_collect_to_vec(mailbox.collect().unwrap());
    assert!(sums.iter().all(|sum| (sum - 1002.0).abs() < 0.01), "{sums:?}");
    assert_eq!(stream.submissions() - before, 1);

    step(&mut *mailbox).unwrap();
    stream.device.destroy();
    let outcomes =
        [queue.synchronize(), step(&mut *mailbox), mailbox.collect().map(drop), device.allocate(64).map(drop)];
    for outcome in outcomes {
        assert!(matches!(outcome, Err(Error::Driver { .. })), "{outcome:?}");
    }
}
