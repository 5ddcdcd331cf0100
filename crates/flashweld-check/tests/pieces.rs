//! A matrix that is larger than a buffer may be gives what it does in one. It sets a variable, so it is a process of its own.
#![cfg(feature = "wgpu")]

use flashweld::{Buffer, Device, DeviceKind, Embed, GateUp, Matmul, MatrixShape, Result, WeightType, Workspace};
use flashweld_check::data::{HostMatrix, Random};

const SHAPE: MatrixShape = MatrixShape::new(WeightType::Q6_K, 1001, 768);
const LIMIT: usize = 200_000;

fn results(device: &Device, matrix: &HostMatrix) -> Result<Vec<Vec<f32>>> {
    let (stream, weights, random) = (device.stream()?, matrix.upload(device)?, &mut Random::new(1));
    let ids = Buffer::from_slice(device, &[0, 303, 304, 700, 1000, 1001])?;
    let mut rows = Buffer::zeros(device, ids.len() * SHAPE.columns)?;
    Embed { weights: SHAPE, tokens: ids.len() }.plan(device)?.run(&stream, &weights, ids.view(), rows.view_mut())?;
    let mut results = vec![stream.to_vec(rows.view())?];
    for (tokens, residual) in [(1, false), (3, true), (10, true)] {
        let plan = Matmul { residual, ..Matmul::new(SHAPE, tokens) }.plan(device)?;
        let input = Buffer::from_slice(device, &random.normals::<f32>(tokens * SHAPE.columns))?;
        let mut output = Buffer::from_slice(device, &random.normals::<f32>(tokens * SHAPE.rows))?;
        let mut workspace = Workspace::new(device, plan.workspace_bytes())?;
        plan.run(&stream, &weights, input.view().into(), output.view_mut(), &mut workspace)?;
        results.push(stream.to_vec(output.view())?);
    }
    Ok(results)
}

#[test]
fn pieces_give_the_results_of_one_buffer() -> Result<()> {
    // SAFETY: this is the only test, and no other thread has started.
    unsafe { std::env::set_var("FLASHWELD_WGPU_BUFFER_BYTES", LIMIT.to_string()) };
    let (limited, matrix) = (Device::open(DeviceKind::Vulkan, None)?, HostMatrix::random(SHAPE, &mut Random::new(0)));
    assert!(SHAPE.packed_bytes() > 3 * LIMIT && limited.info().max_buffer_bytes <= Some(LIMIT));
    let pieces = results(&limited, &matrix)?.concat();
    let refusal = GateUp::new([SHAPE; 2], 1).plan(&limited).err().expect("a fused matrix has no pieces");
    assert!(refusal.to_string().contains("must fit one buffer"), "{refusal}");

    // SAFETY: the driver's threads are idle, and only `Device::open` reads the variable.
    unsafe { std::env::remove_var("FLASHWELD_WGPU_BUFFER_BYTES") };
    let whole = results(&Device::open(DeviceKind::Vulkan, None)?, &matrix)?.concat();
    assert_eq!(whole.iter().filter(|value| value.is_nan()).count(), SHAPE.columns, "one id is past the table");
    for (index, (piece, whole)) in pieces.iter().zip(&whole).enumerate() {
        assert!((piece - whole).abs() < 1e-4 || piece.is_nan() && whole.is_nan(), "{index}: {piece}, not {whole}");
    }
    Ok(())
}
