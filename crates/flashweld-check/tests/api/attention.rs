use flashweld::{
    Algorithm, Attention, AttentionExtras, AttentionStrides, AttentionViews, Dtype, Error, Keys, Mask, MaskKind,
    MergeAttention, Plan, Queries, Strides, Workspace, attention, bf16, f16,
};

use super::{Buffer, Ones, assert_descriptor_error, assert_operand_error};

/// Queries and the output have 96 elements, and keys and values 160.
const CALL: Attention = Attention::new(Dtype::F16, 2, [3, 5], 2, 8);

#[test]
fn meaningless_descriptors_name_their_fault() {
    let device = &Ones::new().device;
    let [queries, keys, values, output, log_sum_exp] = CALL.tensor_strides();
    let dense = AttentionStrides { queries, keys, values, output, log_sum_exp };
    let overlapping = AttentionStrides { output: Strides { head: 7, ..output }, ..dense };
    let repeated = AttentionStrides { log_sum_exp: Strides { batch: 0, ..log_sum_exp }, ..dense };
    let short = Mask { kind: MaskKind::Bias, covers: [3, 4], strides: [0, 0, 4, 1] };
    let paged = |pages, page_tokens, table_width| Keys::Paged { pages, page_tokens, table_width };
    let long = Attention::new(Dtype::F16, 1, [1 << 17; 2], 1, 8);
    for (descriptor, words) in [
        (Attention { batch: 0, ..CALL }, "sequences, not 0"),
        (Attention { queries: Queries::Packed(0), ..CALL }, "queries, not 0"),
        (Attention { keys: Keys::Padded(usize::MAX), ..CALL }, "keys, not 18446744073709551615"),
        (Attention { keys: paged(0, 16, 1), ..CALL }, "pages, not 0"),
        (Attention { keys: paged(1, 0, 1), ..CALL }, "keys, not 0"),
        (Attention { keys: paged(1, usize::MAX, 2), ..CALL }, "keys, not"),
        (Attention { kv_heads: 0, ..CALL }, "among 0 KV heads"),
        (Attention { heads: 7, ..CALL }, "7 query heads do not divide among 2"),
        (Attention { qk_dim: 513, ..CALL }, "dimensions of a query, not 513"),
        (Attention { v_dim: 0, ..CALL }, "dimensions of a value, not 0"),
        (Attention { batch: 1 << 28, queries: Queries::Each(1 << 28), heads: 4096, ..CALL }, "rows"),
        (Attention { scale: Some(f32::NAN), ..CALL }, "the scale must be finite"),
        (Attention { soft_cap: Some(0.0), ..CALL }, "the soft cap must be positive"),
        (Attention { soft_cap: Some(f32::INFINITY), ..CALL }, "the soft cap"),
        (Attention { strides: Some(overlapping), ..CALL }, "the output's rows overlap"),
        (Attention { strides: Some(repeated), log_sum_exp: true, ..CALL }, "the log-sum-exp's elements overlap"),
        (Attention { mask: Some(short), ..CALL }, "the mask covers [3, 4]"),
        (Attention { algorithm: Algorithm::Naive, ..long }, "17179869184 scores"),
    ] {
        assert_descriptor_error(Plan::attention(device, descriptor), words);
    }
    let endless = AttentionStrides { keys: Strides { token: usize::MAX, ..keys }, ..dense };
    assert_operand_error(
        Plan::attention(device, Attention { strides: Some(endless), ..CALL }).map(drop),
        "keys",
        "limit",
    );
    assert_descriptor_error(MergeAttention { dtype: Dtype::F32, rows: 0, dim: 8 }.plan(device), "rows, not 0");
    assert_descriptor_error(MergeAttention { dtype: Dtype::F32, rows: 1, dim: 513 }.plan(device), "not 513");
}

#[test]
fn views_must_suit_the_descriptor() {
    let ones = Ones::new();
    let (input, sinks, mask) = (ones.zeros::<f16>(160), ones.zeros::<f32>(2), ones.zeros::<u8>(14));
    let run = |descriptor, output_len, has_sinks: bool, has_mask: bool| {
        let (plan, mut output) = (Plan::attention(&ones.device, descriptor)?, ones.zeros(output_len));
        let extras = AttentionExtras {
            sinks: has_sinks.then(|| sinks.view()),
            mask: has_mask.then(|| mask.view()),
            ..AttentionExtras::NONE
        };
        let views = AttentionViews { extras, ..AttentionViews::new([input.view(); 3], output.view_mut()) };
        plan.run(&ones.stream, views, &mut Workspace::new(&ones.device, plan.workspace_bytes())?)
    };
    let length = |operand, expected, actual| Err(Error::Length { op: "attention", operand, expected, actual });
    let masked = |kind| Attention { mask: Some(Mask { kind, covers: [3, 5], strides: [0, 0, 5, 1] }), ..CALL };
    assert_eq!(run(CALL, 96, false, false), Ok(()));
    assert_eq!(run(CALL, 95, false, false), length("output", 96, 95));
    assert_eq!(run(Attention { keys: Keys::Each(6), ..CALL }, 96, false, false), length("keys", 192, 160));
    assert_eq!(run(masked(MaskKind::Boolean), 96, false, true), length("mask", 15, 14));
    assert_operand_error(run(masked(MaskKind::Bias), 96, false, true), "mask", "no use");
    assert_operand_error(run(CALL, 96, true, false), "sinks", "no use");
    assert_operand_error(run(Attention { dtype: Dtype::BF16, ..CALL }, 96, false, false), "output", "is F16");
    for (descriptor, missing) in [
        (Attention { sinks: true, ..CALL }, "sinks"),
        (Attention { alibi: true, ..CALL }, "slopes"),
        (Attention { log_sum_exp: true, ..CALL }, "log_sum_exp"),
        (Attention { queries: Queries::Packed(6), ..CALL }, "query_offsets"),
        (Attention { keys: Keys::Packed(10), ..CALL }, "key_offsets"),
        (Attention { keys: Keys::Padded(5), ..CALL }, "key_lengths"),
    ] {
        assert_operand_error(run(descriptor, 96, false, false), missing, "is missing");
    }
}

#[test]
fn the_one_line_attention_makes_its_output() {
    let ones = Ones::new();
    let (zeros, values) = (ones.zeros(2), Buffer::from_slice(&ones.device, &[1.0, 4.0].map(bf16::from_f32)).unwrap());
    let descriptor = Attention::new(Dtype::BF16, 1, [1, 2], 1, 1);
    let output = attention(&ones.stream, descriptor, [zeros.view(), zeros.view(), values.view()]).unwrap();
    assert_eq!(ones.stream.to_vec(output.view()).unwrap(), [bf16::from_f32(2.5)]);
}
