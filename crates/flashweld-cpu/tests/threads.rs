//! What the CPU promises about threads. The table in `flashweld-check` tests the values themselves.

use std::{num::NonZeroUsize, sync::Arc, thread};

use flashweld_core::{
    Matrix, MatrixShape, RowOrder, WeightType,
    attention::{Algorithm, Attention, AttentionBackward, Dtype, Switch, Window},
    backend::{Backend, Call},
    kv::{DecodeOptions, KvCode, KvFormat, Side},
    op::{Activation, Epilogue, Heads, InputForm, MatmulKernel, Op, Projection, Tiling},
    operand::{Operands, Role, Span},
    pack,
    sampling::mix,
};
use flashweld_cpu::{InstructionSet, MAX_THREADS, open};
use half::{bf16, f16};

fn device(instructions: InstructionSet, threads: usize) -> Arc<dyn Backend> {
    open(instructions, NonZeroUsize::new(threads)).unwrap()
}

fn noise(seed: u32, len: usize) -> Vec<f32> {
    (0..len as u32).map(|index| mix(mix(seed) ^ index) as i32 as f32 / i32::MAX as f32).collect()
}

fn upload<T: bytemuck::Pod>(device: &dyn Backend, values: &[T]) -> Span {
    let bytes = size_of_val(values);
    let memory = device.upload(bytes, &mut |target| target.copy_from_slice(bytemuck::cast_slice(values))).unwrap();
    Span { memory, offset: 0, bytes }
}

/// A call of `op` with these operands, a workspace and `outputs` floats of output.
fn call(device: &dyn Backend, op: &Op, given: Vec<(Role, Span)>, outputs: usize) -> Call {
    op.validate().unwrap();
    let (kernel, mut operands) = (device.plan(op).unwrap(), Operands::default());
    operands.set(Role::Scratch, upload(device, &vec![0xFFu8; kernel.scratch_bytes()]));
    operands.set(Role::Output, upload(device, &vec![0f32; outputs]));
    given.into_iter().for_each(|(role, span)| operands.set(role, span));
    op.needs().iter().for_each(|need| need.check("test", &operands[need.role]).unwrap());
    Call { kernel, operands }
}

fn run(device: &dyn Backend, calls: &[Call]) -> Vec<f32> {
    run_for(device, calls, Role::Output)
}

/// Runs the calls, and reads an operand of the first.
fn run_for(device: &dyn Backend, calls: &[Call], role: Role) -> Vec<f32> {
    let (queue, span) = (device.queue().unwrap(), &calls[0].operands[role]);
    let mut output = vec![0f32; span.bytes / size_of::<f32>()];
    // SAFETY: `call` checked the operands, which are separate allocations, and `output` is as long as the span.
    unsafe {
        queue.run(calls).unwrap();
        queue.read(span, bytemuck::cast_slice_mut(&mut output)).unwrap();
    }
    assert!(output.iter().all(|value| value.is_finite()));
    output
}

fn projection(device: &dyn Backend, types: &[WeightType], epilogue: Epilogue, tokens: &[u32]) -> Call {
    let (rows, columns) = (500, 512);
    let matrices: Vec<_> = types.iter().map(|&weight_type| MatrixShape::new(weight_type, rows, columns)).collect();
    let input: Vec<f32> = tokens.iter().flat_map(|&token| noise(token, columns)).collect();
    let mut given = vec![(Role::Input, upload(device, &input))];
    for (index, &shape) in (0..).zip(&matrices) {
        // With the top exponent bit of every float clear, any bytes are a finite matrix.
        let file: Vec<u8> = (0..shape.file_bytes() as u32).map(|at| mix(at) as u8 & !0x40).collect();
        let mut packed = vec![0; shape.packed_bytes()];
        pack(Matrix::new(shape, &file).unwrap(), RowOrder::Natural, &mut packed);
        given.push((Role::Matrix(index), upload(device, &packed)));
    }
    let (input, kernel) = (InputForm::Float, MatmulKernel::Auto);
    let op = Op::Project(Projection { tokens: tokens.len(), matrices, input, epilogue, kernel });
    call(device, &op, given, tokens.len() * rows)
}

fn gate_up(device: &dyn Backend, tokens: &[u32]) -> Call {
    projection(device, &[WeightType::Q4_K, WeightType::F16], Epilogue::Gate(Activation::Silu), tokens)
}

/// The tokens have lengths from one key to more pages than there are splits.
fn attention(device: &dyn Backend, tokens: &[u32]) -> Call {
    let (heads, pages) = (Heads { query: 10, kv: 2, dim: 40 }, 40);
    let pool = |seed| Vec::from_iter(noise(seed, pages * heads.page_elements()).into_iter().map(f16::from_f32));
    let queries: Vec<f32> = tokens.iter().flat_map(|&token| noise(token, heads.widths()[0])).collect();
    let given = vec![
        (Role::Input, upload(device, &queries)),
        (Role::Keys, upload(device, &pool(100))),
        (Role::Values, upload(device, &pool(101))),
        (Role::PageTable, upload(device, &Vec::from_iter(0..pages as u32).repeat(tokens.len()))),
        (Role::Positions, upload(device, &Vec::from_iter(tokens.iter().map(|token| token * 401)))),
    ];
    call(
        device,
        &Op::Attend { tokens: tokens.len(), heads, scale: 0.5, options: DecodeOptions::PLAIN },
        given,
        queries.len(),
    )
}

/// The same over TurboQuant. Any finite f16s make a valid pool of any code.
fn coded_attention(device: &dyn Backend, tokens: &[u32]) -> Call {
    let (heads, pages) = (Heads { query: 10, kv: 2, dim: 80 }, 40);
    let format = KvFormat { keys: KvCode::Tq5, values: KvCode::Tq3 };
    let pool = |side, format: KvFormat| {
        let elements = noise(side as u32, pages * format.page_bytes(side, heads) / 2);
        upload(device, &Vec::from_iter(elements.into_iter().map(f16::from_f32)))
    };
    let queries: Vec<f32> = tokens.iter().flat_map(|&token| noise(token, heads.widths()[0])).collect();
    let table = upload(device, &Vec::from_iter(0..pages as u32).repeat(tokens.len()));
    let given = vec![
        (Role::Input, upload(device, &queries)),
        (Role::Keys, pool(Side::Keys, format.exact())),
        (Role::Values, pool(Side::Values, format.exact())),
        (Role::OtherKeys, pool(Side::Keys, format)),
        (Role::OtherValues, pool(Side::Values, format)),
        (Role::PageTable, table.clone()),
        (Role::CodedTable, table),
        (Role::Positions, upload(device, &Vec::from_iter(tokens.iter().map(|token| token * 401)))),
    ];
    let options = DecodeOptions { format, ..DecodeOptions::PLAIN };
    call(device, &Op::Attend { tokens: tokens.len(), heads, scale: 0.5, options }, given, queries.len())
}

#[test]
fn bits_depend_on_neither_threads_nor_other_tokens() {
    for instructions in InstructionSet::available() {
        for (op, count) in [(gate_up as fn(&dyn Backend, &[u32]) -> Call, 200), (attention, 7), (coded_attention, 7)] {
            let tokens = Vec::from_iter(0..count);
            let alone = device(instructions, 1);
            let expected: Vec<f32> = tokens.iter().flat_map(|&token| run(&*alone, &[op(&*alone, &[token])])).collect();
            for threads in [1, 2, 5] {
                let together = device(instructions, threads);
                assert!(run(&*together, &[op(&*together, &tokens)]) == expected, "{instructions}, {threads} threads");
            }
        }
    }
}

#[test]
fn every_type_gives_the_bits_of_one_token_to_many() {
    let tokens = Vec::from_iter(0..11);
    for instructions in InstructionSet::available() {
        let device = device(instructions, 2);
        for weight_type in WeightType::ALL {
            let bits = |tokens: &[u32]| run(&*device, &[projection(&*device, &[weight_type], Epilogue::Store, tokens)]);
            let expected: Vec<f32> = tokens.chunks(1).flat_map(bits).collect();
            for count in 2..=tokens.len() {
                assert!(expected.starts_with(&bits(&tokens[..count])), "{instructions}, {weight_type}, {count} tokens");
            }
        }
    }
}

#[test]
fn a_tiling_is_refused() {
    let kernel = MatmulKernel::Tiled(Tiling { rows: 128, tokens: 64, sharers: 1 });
    let matrices = vec![MatrixShape::new(WeightType::Q4_0, 128, 256)];
    let op =
        Op::Project(Projection { tokens: 64, matrices, input: InputForm::Float, epilogue: Epilogue::Store, kernel });
    let error = device(InstructionSet::best(), 1).plan(&op).err().unwrap();
    assert!(error.to_string().starts_with("matmul: the tiled kernel needs a GPU"), "{error}");
}

/// The shapes have several tiles, split keys, and few rows whose KV heads share a tile.
#[test]
fn attention_bits_depend_on_neither_threads_nor_subtiling() {
    let window = Window { before: Some(1100), after: Some(0) };
    for (lengths, algorithm) in [
        ([250, 1300], Algorithm::Flash),
        ([250, 1300], Algorithm::Tiled),
        ([30, 2100], Algorithm::Flash),
        ([2, 2100], Algorithm::Flash),
    ] {
        let descriptor = Attention { kv_heads: 4, window, algorithm, ..Attention::new(Dtype::BF16, 1, lengths, 8, 24) };
        let [queries, keys] = [lengths[0] * 8 * 24, lengths[1] * 4 * 24];
        for instructions in InstructionSet::available() {
            let bits = |threads, subtiling| {
                let device = device(instructions, threads);
                let tensor =
                    |seed, len| upload(&*device, &Vec::from_iter(noise(seed, len).into_iter().map(bf16::from_f32)));
                let given = vec![
                    (Role::Input, tensor(0, queries)),
                    (Role::Keys, tensor(1, keys)),
                    (Role::Values, tensor(2, keys)),
                ];
                let op = Op::Attention(Attention { subtiling, ..descriptor });
                bytemuck::cast_vec::<_, u32>(run(&*device, &[call(&*device, &op, given, queries / 2)]))
            };
            let expected = bits(1, Switch::On);
            for (threads, subtiling) in [(2, Switch::Auto), (5, Switch::Auto), (2, Switch::Off)] {
                assert!(bits(threads, subtiling) == expected, "{instructions}, {threads} threads, {lengths:?}");
            }
        }
    }
}

/// Many tiles of one KV head add to each block of keys, and the window gives each block other first and last tiles.
#[test]
fn gradient_bits_do_not_depend_on_threads() {
    let (tokens, heads, dim) = (700, 4, 24);
    let forward = Attention {
        kv_heads: 1,
        window: Window { before: Some(300), after: Some(20) },
        dropout: Some(0.25),
        log_sum_exp: true,
        ..Attention::new(Dtype::F32, 1, [tokens; 2], heads, dim)
    };
    let [queries, keys] = [tokens * heads * dim, tokens * dim];
    let operands = [
        (Role::Input, queries),
        (Role::Keys, keys),
        (Role::Values, keys),
        (Role::Output, queries),
        (Role::LogSumExp, tokens * heads),
        (Role::Seeds, 2),
    ];
    let gradients = (0..).map(Role::Gradient).zip([queries, keys, keys, queries]);
    for instructions in InstructionSet::available() {
        let bits = |threads| {
            let device = device(instructions, threads);
            let roles = operands.into_iter().chain(gradients.clone());
            let given =
                Vec::from_iter((0..).zip(roles).map(|(seed, (role, len))| (role, upload(&*device, &noise(seed, len)))));
            run(&*device, &[call(&*device, &Op::Attention(forward), given[..operands.len()].to_vec(), 0)]);
            let backward = [call(&*device, &Op::Backward(AttentionBackward::new(forward)), given, 0)];
            [0, 1, 2].map(|index| bytemuck::cast_vec::<_, u32>(run_for(&*device, &backward, Role::Gradient(index))))
        };
        let expected = bits(1);
        for threads in [2, 5, 32] {
            assert!(bits(threads) == expected, "{instructions}, {threads} threads");
        }
    }
}

#[test]
fn queues_on_several_threads_lose_no_update() {
    let (device, (queues, runs)) = (device(InstructionSet::best(), 3), (4, 50));
    let add = || projection(&*device, &[WeightType::Q4_0], Epilogue::Add, &[1]);
    let (expected, shared) = (run(&*device, &vec![add(); queues * runs + 1]), [add()]);
    thread::scope(|scope| {
        for _ in 0..queues {
            scope.spawn(|| (0..runs).for_each(|_| drop(run(&*device, &shared))));
        }
    });
    assert!(run(&*device, &shared) == expected);
}

#[test]
fn too_many_threads_are_refused() {
    let error = open(InstructionSet::best(), NonZeroUsize::new(MAX_THREADS + 1)).err().unwrap();
    assert_eq!(error.to_string(), "cpu: there must be 1 to 1024 threads, not 1025");
}
