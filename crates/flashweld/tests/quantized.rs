//! Quantized attention on each of the CPU's instruction sets, against float attention over what its codes stand for.

use flashweld::{
    Attention, AttentionBackward, AttentionExtras, AttentionStrides, AttentionViews, BackwardViews, Buffer,
    DequantizeTensor, Device, Dtype, Extent, Granularity, InstructionSet, Keys, Operand, Plan, Precision,
    QuantizeTensor, QuantizedAttention, QuantizedBackward, QuantizedParts, QuantizedShape, QuantizedTensor, Queries,
    Result, Strategy, Stream, View, Window, Workspace,
};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

fn random_strategy(rng: &mut Xoshiro256PlusPlus) -> Strategy {
    Strategy {
        precision: if rng.random() { Precision::Int8 } else { Precision::Int4 },
        granularity: [Granularity::Tensor, Granularity::Row, Granularity::Block(37)][rng.random_range(0..3)],
        symmetric: rng.random(),
        centring: [None, Some(128), Some(Strategy::WHOLE_SEQUENCE)][rng.random_range(0..3)],
        rotated: rng.random(),
    }
}

fn random_tensor(device: &Device, rng: &mut Xoshiro256PlusPlus, extent: Extent) -> Result<Buffer<f32>> {
    let len = extent.span(extent.token_major());
    Buffer::from_slice(
        device,
        &Vec::from_iter((0..len).map(|index| rng.random_range(-2.0..2.0) + (index % 4) as f32 / 4.0)),
    )
}

/// A workspace whose floats are all NaN.
fn dirty(device: &Device, bytes: usize) -> Result<Workspace> {
    Workspace::from_buffer(device, Buffer::from_slice(device, &vec![0xFF; bytes])?)
}

/// The tensor, and the floats that it stands for.
fn round_trip(stream: &Stream, from: QuantizeTensor, floats: View<'_, f32>) -> Result<(QuantizedTensor, Buffer<f32>)> {
    let (device, QuantizeTensor { shape, dtype, strides }) = (stream.device(), from);
    let (there, back) = (from.plan(device)?, DequantizeTensor { shape, dtype, strides }.plan(device)?);
    let (mut tensor, mut restored) = (QuantizedTensor::zeros(device, shape)?, Buffer::zeros(device, floats.len())?);
    there.run(stream, floats, &mut tensor, &mut dirty(device, there.workspace_bytes())?)?;
    back.run(stream, &tensor, restored.view_mut(), &mut dirty(device, back.workspace_bytes())?)?;
    Ok((tensor, restored))
}

fn assert_close(stream: &Stream, [actual, expected]: [&Buffer<f32>; 2], bound: f32, what: &str) -> Result<()> {
    for (index, (a, b)) in stream.to_vec(actual.view())?.into_iter().zip(stream.to_vec(expected.view())?).enumerate() {
        assert!(a == b || (a - b).abs() <= bound, "element {index} is {a}, not {b}: {what}");
    }
    Ok(())
}

fn streams() -> impl Iterator<Item = Stream> {
    InstructionSet::available().into_iter().map(|set| Device::cpu_with(set, None).unwrap().stream().unwrap())
}

#[test]
fn a_round_trip_is_within_half_a_step() -> Result<()> {
    for stream in streams() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..60 {
            let extent =
                Extent { batch: 2, tokens: rng.random_range(1..300), heads: 3, dim: 16 * rng.random_range(1..7) };
            let shape = QuantizedShape { extent, strategy: random_strategy(&mut rng) };
            let floats = random_tensor(stream.device(), &mut rng, extent)?;
            let strides = rng.random::<bool>().then(|| extent.head_major());
            let (tensor, restored) =
                round_trip(&stream, QuantizeTensor { shape, dtype: Dtype::F32, strides }, floats.view())?;
            let step = stream.to_vec(tensor.parts().scales.view())?.into_iter().fold(0.0, f32::max);
            assert!(step * shape.strategy.precision.largest() as f32 <= 10.0, "the step is {step}: {shape:?}");
            // A rotation mixes the errors, each of which has a deviation of 0.29 steps.
            let steps = if shape.strategy.rotated { 1.75 } else { 0.5 };
            assert_close(&stream, [&restored, &floats], steps * step + 1e-5, &format!("{shape:?}"))?;
        }
    }
    Ok(())
}

fn random_call(rng: &mut Xoshiro256PlusPlus) -> QuantizedAttention {
    let lengths = [[2, 70, 300][rng.random_range(0..3)], [5, 140, 1100][rng.random_range(0..3)]];
    let mut call = Attention {
        kv_heads: [1, 2, 4][rng.random_range(0..3)],
        v_dim: 32,
        window: [Window::FULL, Window::CAUSAL, Window { before: Some(150), after: Some(3) }][rng.random_range(0..3)],
        soft_cap: rng.random_bool(0.3).then_some(4.0),
        sinks: rng.random(),
        log_sum_exp: true,
        ..Attention::new(Dtype::F32, 2, lengths, 4, [16, 64, 80][rng.random_range(0..3)])
    };
    let (rotated, packed) = (rng.random(), [rng.random_bool(0.25), rng.random_bool(0.25)]);
    call.queries = if packed[0] { Queries::Packed(lengths[0]) } else { call.queries };
    call.keys = if packed[1] { Keys::Packed(lengths[1]) } else { call.keys };
    let [queries, keys, values, output, log_sum_exp] = call.extents().map(Extent::head_major);
    call.strides = rng.random::<bool>().then_some(AttentionStrides { queries, keys, values, output, log_sum_exp });
    let strategies = [0.9, 0.9, 0.3].map(|chance| {
        let strategy = Strategy { rotated, ..random_strategy(rng) };
        let whole = strategy.centring.and(Some(Strategy::WHOLE_SEQUENCE));
        rng.random_bool(chance).then_some(if packed == [false; 2] {
            strategy
        } else {
            Strategy { centring: whole, ..strategy }
        })
    });
    QuantizedAttention { attention: call, strategies }
}

/// Runs both passes of a call on floats and ready tensors, and the float passes on what those stand for.
fn compare_with_floats(stream: &Stream, rng: &mut Xoshiro256PlusPlus, quantized: QuantizedAttention) -> Result<()> {
    let (device, call, what) = (stream.device(), quantized.attention, format!("{quantized:?}"));
    let floats = call.extents().map(|extent| random_tensor(device, rng, extent).unwrap());
    let trips = [0, 1, 2].map(|index| {
        let shape = QuantizedShape { extent: call.extents()[index], strategy: quantized.strategies[index]? };
        let from = QuantizeTensor { shape, dtype: call.dtype, strides: Some(call.tensor_strides()[index]) };
        Some(round_trip(stream, from, floats[index].view()).unwrap())
    });
    let restored = [0, 1, 2].map(|index| trips[index].as_ref().map_or(&floats[index], |trip| &trip.1).view());
    let operands: [Operand<'_, f32>; 3] = [0, 1, 2].map(|index| match &trips[index] {
        Some((tensor, _)) if rng.random() => tensor.into(),
        _ => floats[index].view().into(),
    });
    let offsets = [0, 1].map(|index| call.extents()[index].tokens as u32);
    let offsets = offsets.map(|total| Buffer::from_slice(device, &[0, total / 3, total]).unwrap());
    let sinks = Buffer::from_slice(device, &[-1.0, 0.0, 2.0, 5.0])?;
    let extras = AttentionExtras {
        query_offsets: matches!(call.queries, Queries::Packed(_)).then(|| offsets[0].view()),
        key_offsets: matches!(call.keys, Keys::Packed(_)).then(|| offsets[1].view()),
        sinks: call.sinks.then(|| sinks.view()),
        ..AttentionExtras::NONE
    };
    let [mut actual, mut expected] =
        [(); 2].map(|()| floats.each_ref().map(|like| Buffer::zeros(device, like.len()).unwrap()));

    let (forward, backward) = (quantized.plan(device)?, QuantizedBackward::new(quantized).plan(device)?);
    let [queries, keys, values, output, statistics] = &mut actual;
    let mut workspaces = [dirty(device, forward.workspace_bytes())?, dirty(device, backward.workspace_bytes())?];
    let graph = stream.capture(|| {
        let views = AttentionViews::new(operands, output.view_mut());
        let log_sum_exp = Some(statistics.view_mut());
        forward.run(stream, AttentionViews { log_sum_exp, extras, ..views }, &mut workspaces[0])?;
        let gradients = [queries, keys, values].map(Buffer::view_mut);
        let views = BackwardViews::new(operands, (output.view(), statistics.view()), floats[3].view(), gradients);
        backward.run(stream, BackwardViews { extras, ..views }, &mut workspaces[1])
    })?;
    stream.replay(&graph)?;

    let (forward, backward) =
        (Plan::attention(device, call)?, Plan::attention_backward(device, AttentionBackward::new(call))?);
    let [queries, keys, values, output, statistics] = &mut expected;
    let mut workspace = dirty(device, forward.workspace_bytes().max(backward.workspace_bytes()))?;
    let views = AttentionViews::new(restored, output.view_mut());
    forward.run(
        stream,
        AttentionViews { log_sum_exp: Some(statistics.view_mut()), extras, ..views },
        &mut workspace,
    )?;
    let gradients = [queries, keys, values].map(Buffer::view_mut);
    let views = BackwardViews::new(restored, (output.view(), statistics.view()), floats[3].view(), gradients);
    backward.run(stream, BackwardViews { extras, ..views }, &mut workspace)?;

    actual
        .iter()
        .zip(&expected)
        .try_for_each(|(actual, expected)| assert_close(stream, [actual, expected], 3e-5, &what))
}

#[test]
fn both_passes_equal_float_attention_over_the_dequantized_operands() -> Result<()> {
    for (seed, stream) in (0..).zip(streams()) {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        for _ in 0..80 {
            let call = random_call(&mut rng);
            compare_with_floats(&stream, &mut rng, call)?;
        }
    }
    Ok(())
}

#[test]
fn an_element_that_is_not_finite_spoils_its_row_and_no_other() -> Result<()> {
    let extent = Extent { batch: 1, tokens: 3, heads: 1, dim: 32 };
    let shape = QuantizedShape { extent, strategy: Strategy { centring: None, ..Strategy::INT8 } };
    for stream in streams() {
        let mut values = [0.0; 96];
        (values[3], values[90]) = (f32::NAN, f32::INFINITY);
        let floats = Buffer::from_slice(stream.device(), &values)?;
        let restored = round_trip(&stream, QuantizeTensor::new(shape, Dtype::F32), floats.view())?.1;
        for (index, value) in stream.to_vec(restored.view())?.into_iter().enumerate() {
            assert!(if index / 32 == 1 { value == 0.0 } else { value.is_nan() }, "element {index} is {value}");
        }
    }
    Ok(())
}

#[test]
fn mistakes_are_refused_by_name() -> Result<()> {
    let (device, call) = (Device::cpu(None)?, Attention::new(Dtype::F32, 1, [4, 4], 1, 16));
    let (stream, plan) = (device.stream()?, QuantizedAttention::int8(call).plan(&device)?);
    let shape = QuantizedShape { extent: call.extents()[0], strategy: Strategy::INT8 };
    let rotated = QuantizedShape { strategy: Strategy { rotated: true, ..shape.strategy }, ..shape };
    let (right, wrong) = (QuantizedTensor::zeros(&device, shape)?, QuantizedTensor::zeros(&device, rotated)?);
    let (floats, mut output) = (Buffer::<f32>::zeros(&device, 64)?, Buffer::zeros(&device, 64)?);
    let (whole, short, bytes) = (floats.view().into(), floats.slice(0..63)?.into(), plan.workspace_bytes());
    for (operands, bytes, expected) in [
        ([whole, Operand::from(&wrong), whole], bytes, "`keys` is QuantizedShape"),
        (
            [whole, whole, Operand::from(&right)],
            bytes,
            "`values` is quantized, but the descriptor gives it no strategy",
        ),
        ([short, whole, whole], bytes, "`queries` has 63 elements, but needs 64"),
        ([whole; 3], bytes - 1, "`workspace` has"),
    ] {
        let outcome = plan.run(&stream, AttentionViews::new(operands, output.view_mut()), &mut dirty(&device, bytes)?);
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let padded = Attention { keys: Keys::Padded(4), ..call };
    let values = QuantizedAttention { attention: padded, strategies: [None, None, Some(Strategy::INT8)] };
    assert!(values.plan(&device).err().unwrap().to_string().contains("cannot be padded or paged"));
    let without_means = QuantizedTensor::from_parts(shape, QuantizedParts { means: None, ..right.into_parts() });
    assert!(without_means.err().unwrap().to_string().contains("`means` are missing"));
    Ok(())
}
