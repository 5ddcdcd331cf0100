//! The public API's typed errors, and its use of foreign memory.

mod attention;
mod pages;

use flashweld::{
    Buffer, DecodeAttention, Device, DeviceKind, Error, Heads, Input, InputForm, Matmul, MatmulKernel, Matrix,
    MatrixShape, PagedKv, Plan, Pools, Quantize, Result, Sample, Sampling, Stream, View, WeightType, Weights,
    Workspace, f16, matmul,
};
use flashweld_check::data::HostMatrix;

const SHAPE: MatrixShape = MatrixShape::new(WeightType::Q4_0, 4, 64);

/// A planned product with weights of 1.
struct Ones {
    device: Device,
    stream: Stream,
    weights: Weights,
    plan: Plan<Matmul>,
}

impl Ones {
    fn new() -> Self {
        let device = Device::cpu(None).unwrap();
        let (stream, weights) = (device.stream().unwrap(), HostMatrix::ones(SHAPE).upload(&device).unwrap());
        Self { plan: Matmul::new(SHAPE, 1).plan(&device).unwrap(), device, stream, weights }
    }

    fn zeros<T: bytemuck::Pod>(&self, len: usize) -> Buffer<T> {
        Buffer::zeros(&self.device, len).unwrap()
    }

    fn run(&self, input: Input<'_>, output: &mut Buffer<f32>) -> Result<()> {
        let mut workspace = Workspace::new(&self.device, self.plan.workspace_bytes())?;
        self.plan.run(&self.stream, &self.weights, input, output.view_mut(), &mut workspace)
    }

    fn run_on(&self, input: View<'_, f32>) -> Result<()> {
        self.run(input.into(), &mut self.zeros(SHAPE.rows))
    }
}

#[track_caller]
fn assert_operand_error(result: Result<()>, name: &str, words: &str) {
    match result {
        Err(Error::Operand { operand, reason, .. }) if operand == name && reason.contains(words) => {}
        other => panic!("expected an error about `{name}` that says `{words}`, not {other:?}"),
    }
}

#[track_caller]
fn assert_descriptor_error<T>(result: Result<T>, words: &str) {
    match result.map(drop) {
        Err(Error::Descriptor { reason, .. }) if reason.contains(words) => {}
        other => panic!("expected a descriptor error that says `{words}`, not {other:?}"),
    }
}

#[test]
fn wrong_lengths_give_both_numbers() {
    let ones = Ones::new();
    let length = |op, operand, expected, actual| Err(Error::Length { op, operand, expected, actual });
    assert_eq!(ones.run_on(ones.zeros(63).view()), length("matmul", "input", 64, 63));
    assert_eq!(ones.run(ones.zeros(64).view().into(), &mut ones.zeros(5)), length("matmul", "output", 4, 5));
    assert_eq!(ones.stream.write(ones.zeros(3).view_mut(), &[1u32, 2]), length("write", "view", 2, 3));
    assert_eq!(Matrix::new(SHAPE, &[0; 143]).map(drop), length("matrix", "bytes", 144, 143));
    assert_operand_error(ones.zeros::<f32>(8).slice(4..9).map(drop), "range", "8 elements");
}

#[test]
fn meaningless_descriptors_name_their_fault() {
    let device = &Device::cpu(None).unwrap();
    let plain = |weight_type, rows, columns| Matmul::new(MatrixShape::new(weight_type, rows, columns), 1);
    assert_descriptor_error(plain(WeightType::Q4_K, 4, 576).plan(device), "multiple of 256 columns, not 576");
    assert_descriptor_error(plain(WeightType::F32, 0, 4).plan(device), "0 × 4");
    assert_descriptor_error(plain(WeightType::F32, usize::MAX, usize::MAX).plan(device), "rows and columns");
    assert_descriptor_error(Matmul::new(SHAPE, 0).plan(device), "tokens, not 0");
    let floats = Matmul { input: InputForm::Quantized, ..plain(WeightType::F16, 4, 64) };
    assert_descriptor_error(floats.plan(device), "F16 weights take float activations");
    let naive = Matmul { kernel: MatmulKernel::Naive, residual: true, ..Matmul::new(SHAPE, 1) };
    assert_descriptor_error(naive.plan(device), "fuses nothing");
    assert_descriptor_error(Quantize { tokens: 1, width: 33 }.plan(device), "not 33");
    let attention = |query, kv, dim| DecodeAttention::new(Heads { query, kv, dim }, 1).plan(device);
    assert_descriptor_error(attention(7, 2, 64), "7 query heads do not divide among 2");
    assert_descriptor_error(attention(4, 0, 64), "among 0");
    assert_descriptor_error(attention(4, 2, 520), "not 520");
    let sampling = Sampling { temperature: f32::NAN, ..Sampling::GREEDY };
    assert_descriptor_error(Sample { tokens: 1, vocabulary: 9, sampling }.plan(device), "temperature");
}

#[test]
fn operands_must_be_those_that_were_planned() {
    let mut ones = Ones::new();
    let input = ones.zeros(64);
    let normed = Input::Normed { input: input.view(), norm: input.view() };
    assert_operand_error(ones.run(normed, &mut ones.zeros(4)), "norm", "no use for it");
    ones.weights = HostMatrix::ones(MatrixShape::new(WeightType::Q4_0, 5, 64)).upload(&ones.device).unwrap();
    assert_operand_error(ones.run_on(input.view()), "first matrix", "Q4_0 5 × 64, but the plan is for Q4_0 4 × 64");
}

#[test]
fn another_devices_memory_and_stream_are_refused() {
    let (mut ones, other) = (Ones::new(), Ones::new());
    assert_operand_error(ones.run_on(other.zeros(64).view()), "input", "another `Device`");
    ones.stream = other.stream;
    assert_operand_error(ones.run_on(ones.zeros(64).view()), "stream", "another `Device`");
}

#[test]
fn a_misaligned_view_is_refused() {
    let ones = Ones::new();
    let memory = ones.zeros::<f32>(65);
    // SAFETY: the 64 elements lie inside `memory`, which outlives the buffer, and nothing writes them.
    let shifted = unsafe { Buffer::from_raw(&ones.device, memory.address() + 2, 64) }.unwrap();
    assert_operand_error(ones.run_on(shifted.view()), "input", "no multiple of");
}

#[test]
fn attention_checks_its_workspace_and_pools() {
    let ones = Ones::new();
    let heads = Heads { query: 4, kv: 1, dim: 64 };
    let plan = DecodeAttention::new(heads, 1).plan(&ones.device).unwrap();
    let (queries, zero) = (ones.zeros(256), ones.zeros(1));
    let (page, needed) = (heads.page_elements(), plan.workspace_bytes());
    let attend = |key_len, value_len, workspace_bytes| {
        let (keys, values) = (ones.zeros::<f16>(key_len), ones.zeros::<f16>(value_len));
        let exact = Pools { keys: keys.view().cast(), values: values.view().cast(), page_table: zero.view() };
        let cache = PagedKv { exact, coded: None, positions: zero.view(), sinks: None };
        let mut workspace = Workspace::new(&ones.device, workspace_bytes)?;
        plan.run(&ones.stream, queries.view(), cache, ones.zeros(256).view_mut(), &mut workspace)
    };
    assert_eq!(attend(page, page, needed), Ok(()));
    let small = Error::Length { op: "decode attention", operand: "workspace", expected: needed, actual: needed - 1 };
    assert_eq!(attend(page, page, needed - 1), Err(small));
    assert_operand_error(attend(page + 1, page + 1, needed), "keys", "multiple of 4096");
    assert_operand_error(attend(2 * page, page, needed), "values", "1 pages, but `keys` has 2");
}

#[test]
fn lack_of_memory_is_an_error() {
    let device = Device::cpu(None).unwrap();
    for (len, bytes) in [(1 << 58, 1 << 60), (usize::MAX, usize::MAX)] {
        let error = Buffer::<f32>::zeros(&device, len).err();
        assert!(matches!(error, Some(Error::OutOfMemory { requested, .. }) if requested == bytes), "{error:?}");
    }
}

#[test]
fn a_missing_device_is_an_error() {
    let error = Device::cuda(4096).unwrap_err();
    assert!(matches!(error, Error::NoDevice { kind: "cuda", .. }), "{error}");
    if cfg!(not(target_vendor = "apple")) {
        let error = Device::open(DeviceKind::Metal, None).unwrap_err();
        assert!(matches!(error, Error::NoDevice { kind: "metal", .. }), "{error}");
    }
}

#[test]
fn a_capture_refuses_copies_and_then_ends() {
    let ones = Ones::new();
    let (stream, source, mut target) = (&ones.stream, ones.zeros::<u32>(2), ones.zeros(2));
    assert_descriptor_error(stream.capture(|| stream.copy(source.view(), target.view_mut())), "capturing");
    assert_descriptor_error(stream.capture(|| stream.write(target.view_mut(), &[1, 2])), "capturing");
    assert_descriptor_error(stream.capture(|| stream.synchronize()), "capturing");
    stream.write(target.view_mut(), &[3, 4]).unwrap();
    assert_eq!(stream.to_vec(target.view()).unwrap(), [3, 4]);
}

#[test]
fn foreign_memory_is_used_in_place_and_not_freed() {
    #[repr(align(64))]
    struct Aligned<const N: usize>([f32; N]);

    let ones = Ones::new();
    let (input, mut output) = (Box::new(Aligned([127.0; 64])), Box::new(Aligned([-1.0; 5])));
    {
        // SAFETY: both boxes outlive the buffers and the work, and nothing else uses them meanwhile.
        let (input, mut output) = unsafe {
            let input = Buffer::from_raw(&ones.device, input.0.as_ptr() as u64, 64).unwrap();
            (input, Buffer::from_raw(&ones.device, output.0.as_mut_ptr() as u64, 4).unwrap())
        };
        ones.run(input.view().into(), &mut output).unwrap();
        ones.stream.synchronize().unwrap();
    }
    assert_eq!(output.0, [8128.0, 8128.0, 8128.0, 8128.0, -1.0]);
}

#[test]
fn the_one_line_matmul_counts_its_tokens() {
    let ones = Ones::new();
    let input = Buffer::from_slice(&ones.device, &[[127.0; 64], [-254.0; 64]].concat()).unwrap();
    let output = matmul(&ones.stream, &ones.weights, input.view()).unwrap();
    assert_eq!(ones.stream.to_vec(output.view()).unwrap(), [[8128.0; 4], [-16256.0; 4]].concat());
    let ragged = matmul(&ones.stream, &ones.weights, ones.zeros(65).view()).map(drop);
    assert_eq!(ragged, Err(Error::Length { op: "matmul", operand: "input", expected: 128, actual: 65 }));
}
