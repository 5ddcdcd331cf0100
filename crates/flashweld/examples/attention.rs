//! Plans causal attention once, runs it on the best device, and checks the result.
//!
//!     cargo run --release -p flashweld --example attention

use flashweld::{Attention, AttentionViews, Buffer, Device, Dtype, Plan, Result, Window, Workspace, f16};

const TOKENS: usize = 256;
const HEADS: usize = 8;
const DIM: usize = 64;

fn main() -> Result<()> {
    let device = Device::auto(None)?.device;
    let stream = device.stream()?;

    // One sequence, whose query heads share one KV head. Tensors are [batch, token, head, dim].
    let shape = Attention::new(Dtype::F16, 1, [TOKENS, TOKENS], HEADS, DIM);
    let plan = Plan::attention(&device, Attention { kv_heads: 1, window: Window::CAUSAL, ..shape })?;
    let mut workspace = Workspace::new(&device, plan.workspace_bytes())?;
    println!("{device}: {}", plan.explain());

    let positions: Vec<f16> = (0..TOKENS * DIM).map(|index| f16::from_f32((index / DIM) as f32)).collect();
    let queries = Buffer::zeros(&device, TOKENS * HEADS * DIM)?;
    let keys = Buffer::zeros(&device, TOKENS * DIM)?;
    let values = Buffer::from_slice(&device, &positions)?;
    let mut output = Buffer::zeros(&device, queries.len())?;
    let views = AttentionViews::new([queries.view(), keys.view(), values.view()], output.view_mut());
    plan.run(&stream, views, &mut workspace)?;

    // The scores are equal, so a token gets the mean of the positions up to its own.
    let output = stream.to_vec(output.view())?;
    for token in [0, 100, TOKENS - 1] {
        let mean = output[token * HEADS * DIM].to_f32();
        println!("token {token}: {mean}");
        assert!((mean - token as f32 / 2.0).abs() < 0.1);
    }
    Ok(())
}
