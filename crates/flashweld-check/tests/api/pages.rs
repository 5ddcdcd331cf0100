//! Refusals of the ops that read and convert a cache's pages.

use flashweld::{
    DecodeAttention, DecodeOptions, Device, Heads, KvCode, KvFormat, PagedKv, Pools, Recode, Recoding, Side, Transform,
    Workspace,
};

use super::{Ones, assert_descriptor_error, assert_operand_error};

const HEADS: Heads = Heads { query: 2, kv: 1, dim: 64 };
const TQ4: DecodeOptions = DecodeOptions { format: KvFormat::both(KvCode::Tq4), ..DecodeOptions::PLAIN };

#[test]
fn meaningless_descriptors_name_their_fault() {
    let device = &Device::cpu(None).unwrap();
    for (options, dim, words) in [
        (TQ4, 72, "a multiple of 16 for tq4, not 72"),
        (DecodeOptions { sequence_tokens: 0, ..TQ4 }, 64, "1 to 16 queries, not 0"),
        (DecodeOptions { sequence_tokens: 4, ..TQ4 }, 64, "6 tokens do not make sequences of 4"),
        (DecodeOptions { window: Some(0), ..TQ4 }, 64, "at least one key"),
        (DecodeOptions { soft_cap: Some(-1.0), ..TQ4 }, 64, "soft cap must be positive"),
    ] {
        let attention = DecodeAttention { options, ..DecodeAttention::new(Heads { dim, ..HEADS }, 6) };
        assert_descriptor_error(attention.plan(device), words);
    }
    let encode = Recode { jobs: 1, heads: HEADS, format: KvFormat::F16, recoding: Recoding::Encode };
    assert_descriptor_error(encode.plan(device), "f16 has no coded pools");
    assert_descriptor_error(Recode { jobs: 0, format: TQ4.format, ..encode }.plan(device), "jobs, not 0");
    assert_descriptor_error(Transform { rows: 1, dim: 24, inverse: false }.plan(device), "not 24");
}

#[test]
fn attention_needs_the_pools_and_sinks_of_its_options() {
    let ones = Ones::new();
    let (queries, zero, sinks) = (ones.zeros(128), ones.zeros(1), ones.zeros(2));
    let page = |format: KvFormat| Side::BOTH.map(|side| ones.zeros::<u8>(format.page_bytes(side, HEADS)));
    let pages = [page(KvFormat::F16), page(TQ4.format)];
    let [exact, coded] = pages.each_ref().map(|[keys, values]| Pools {
        keys: keys.view(),
        values: values.view(),
        page_table: zero.view(),
    });
    let attend = |options, coded, sinks| {
        let plan = DecodeAttention { options, ..DecodeAttention::new(HEADS, 1) }.plan(&ones.device)?;
        let mut workspace = Workspace::new(&ones.device, plan.workspace_bytes())?;
        let cache = PagedKv { exact, coded, positions: zero.view(), sinks };
        plan.run(&ones.stream, queries.view(), cache, ones.zeros(128).view_mut(), &mut workspace)
    };
    assert_eq!(attend(TQ4, Some(coded), None), Ok(()));
    assert_operand_error(attend(TQ4, None, None), "coded or target keys", "is missing");
    assert_operand_error(attend(TQ4, Some(exact), None), "coded or target keys", "a positive multiple of");
    assert_operand_error(attend(DecodeOptions::PLAIN, Some(coded), None), "coded or target keys", "no use for it");
    assert_operand_error(attend(TQ4, Some(coded), Some(sinks.view())), "sinks", "no use for it");
    assert_operand_error(attend(DecodeOptions { sinks: true, ..TQ4 }, Some(coded), None), "sinks", "is missing");
}
