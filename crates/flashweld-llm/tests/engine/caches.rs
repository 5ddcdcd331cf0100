//! Caches in other formats than f16, and sliding windows.

use std::ops::ControlFlow;

use flashweld::{KvFormat, Sampling, Switch};
use flashweld_llm::{Agreement, Model, Options, Session, perplexity};
use serde_json::json;
use tempfile::tempdir;

use crate::common::{reference::*, *};

const TOKENS: usize = 300;

fn with(kv: &str) -> Options {
    Options { kv: kv.parse().unwrap(), ..Options::default() }
}

/// The logits after each token, of which those before `steps_from` go in chunks and the rest in steps.
fn logits(model: &Model, options: Options, tokens: &[u32], steps_from: usize) -> Vec<f32> {
    let (mut session, mut logits) = (Session::new(model, &options).unwrap(), Vec::new());
    let sequence = session.open(0).unwrap();
    for piece in [&tokens[..steps_from / 7], &tokens[steps_from / 7..steps_from]] {
        session.score(sequence, piece, |_, row| logits.extend(row)).unwrap();
    }
    logits.extend(tokens[steps_from..].iter().flat_map(|&id| session.score_step(&[(sequence, id)]).unwrap()));
    logits
}

fn agreement(expected: &[f32], actual: &[f32]) -> Agreement {
    let mut agreement = Agreement::default();
    expected.chunks(vocabulary::SIZE).zip(actual.chunks(vocabulary::SIZE)).for_each(|(a, b)| agreement.add(a, b));
    agreement
}

/// In one layer the keys and values do not depend on attention, so every route codes the same ones.
fn one_layer() -> Model {
    Tiny::floats(Shape { layers: 1, ..QWEN2 }).load(&cpu())
}

#[test]
fn every_chunking_sees_the_cache_as_steps_do() {
    let (model, tokens) = (one_layer(), random_tokens(0, TOKENS));
    let exact = logits(&model, Options::default(), &tokens, 0);
    for kv in ["tq3", "tq8,tq4", "bf16,tq4"] {
        let in_steps = logits(&model, with(kv), &tokens, 0);
        assert!(agreement(&exact, &in_steps).relative_error() > 5.0 * FLOAT_TOLERANCE, "{kv} changes too little");
        for (chunk_tokens, padding) in [(7, Switch::Off), (13, Switch::On), (50, Switch::On), (211, Switch::Off)] {
            let options = Options { chunk_tokens: Some(chunk_tokens), padding, ..with(kv) };
            assert_close(&in_steps, &logits(&model, options, &tokens, TOKENS - 50), FLOAT_TOLERANCE);
        }
        let chain = Options { unfused_attention: true, ..with(kv) };
        assert_close(&in_steps, &logits(&model, chain, &tokens, 0), FLOAT_TOLERANCE);

        let mut session = Session::new(&model, &with(kv)).unwrap();
        let (sequence, mut len) = (session.open(0).unwrap(), 0);
        for end in [64, 65, 129, 256, 260] {
            let expected = &in_steps[(end - 1) * vocabulary::SIZE..][..vocabulary::SIZE];
            assert_close(expected, &session.score_last(sequence, &tokens[len..end]).unwrap(), 3.0 * FLOAT_TOLERANCE);
            len = end;
        }
    }
}

#[test]
fn more_bits_come_closer_to_the_reference() {
    let (tiny, tokens) = (Tiny::floats(LLAMA), random_tokens(1, TOKENS));
    let (model, reference) = (tiny.load(&cpu()), tiny.reference(&tokens));
    let error = |kv| agreement(&reference, &logits(&model, with(kv), &tokens, TOKENS / 2)).relative_error();
    let errors = ["tq3", "tq4", "tq5", "tq6", "tq8", "f16"].map(error);
    // Three bits leave an error of 0.186 in the keys, and as much in the values. Each further bit halves it.
    assert!(errors[0] < 0.186 * 2f64.sqrt() && errors.is_sorted_by(|coarse, fine| *coarse > 1.5 * fine), "{errors:?}");
    // bf16 has three bits fewer than f16.
    assert!(["bf16", "f16,bf16"].map(error).iter().all(|&error| error < 8.0 * FLOAT_TOLERANCE));
}

#[test]
fn perplexity_compares_what_generation_would_see() {
    let (model, tokens) = (one_layer(), random_tokens(2, 600));
    let kv: KvFormat = "tq3".parse().unwrap();
    let actual = perplexity(&model, &tokens, 600, None, Some(kv), |_| {}).unwrap().against_f16.unwrap();
    let [exact, coded] = ["f16", "tq3"].map(|kv| logits(&model, with(kv), &tokens[..599], 0));
    let expected = agreement(&exact[300 * vocabulary::SIZE..], &coded[300 * vocabulary::SIZE..]);
    assert_eq!(actual.rows(), 299);
    assert!((actual.mean_kl() / expected.mean_kl() - 1.0).abs() < 0.01, "{actual:?} against {expected:?}");
    assert!(actual.same_top().abs_diff(expected.same_top()) <= 1, "{actual:?} against {expected:?}");
}

#[test]
fn a_coded_cache_keeps_five_launches_and_draws_the_same_when_steps_run_ahead() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let launches = |options| Session::new(&model, &options).unwrap().launches_per_layer().unwrap();
    assert_eq!([false, true].map(|unfused_attention| launches(Options { unfused_attention, ..with("tq4") })), [5, 7]);

    let prompts = [1, 60, 64, 130, 20].map(|len| random_tokens(len as u64, len));
    let answers = |sequences, run_ahead| {
        let sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
        let mut session = Session::new(&model, &Options { sequences, run_ahead, sampling, ..with("tq4") }).unwrap();
        let mut answers = vec![Vec::new(); prompts.len()];
        let accept = |index: usize, id| {
            answers[index].push(id);
            if answers[index].len() > 70 + 20 * index { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        session.generate(&prompts, usize::MAX, accept).unwrap();
        answers
    };
    assert_eq!(answers(3, Switch::On), answers(1, Switch::Off));
}

#[test]
fn a_rollback_of_64_tokens_gives_the_same_bits_even_after_a_step_ran_ahead() {
    let (model, tokens) = (Tiny::floats(LLAMA).load(&cpu()), random_tokens(3, 200));
    for len in [127, 128, 129, 191] {
        let mut session = Session::new(&model, &Options { run_ahead: Switch::On, ..with("tq3") }).unwrap();
        let (sequence, mut draws) = (session.open(0).unwrap(), Vec::new());
        session.feed(sequence, &tokens[..len]).unwrap();
        let before = session.score_step(&[(sequence, tokens[len])]).unwrap();
        session.resume(sequence, 1).unwrap();
        (1..64).for_each(|_| session.step(&mut draws).unwrap());
        assert_eq!(session.cached_tokens(sequence).unwrap(), len + 64);
        session.truncate(sequence, len).unwrap();
        assert_eq!(session.score_step(&[(sequence, tokens[len])]).unwrap(), before);
    }
}

#[test]
fn sliding_windows_match_the_reference_and_free_their_pages() {
    let (folder, tokens) = (tempdir().unwrap(), random_tokens(4, 700));
    let (llama, qwen2) = (Tiny::floats(LLAMA), Tiny::floats(QWEN2));
    let mut file = llama.gguf();
    let mistral = load(&cpu(), &file.set("llama.attention.sliding_window", 40u32).save(&folder.path().join("m.gguf")));
    let from_folder = |key: &str, value| {
        let changes = json!({ "use_sliding_window": true, "sliding_window": 70, key: value });
        load(&cpu(), &qwen2.save_folder(folder.path(), 1, changes))
    };
    let counted = from_folder("max_window_layers", json!(1));
    let listed = from_folder("layer_types", json!(["full_attention", "sliding_attention"]));
    for (tiny, model, windows) in
        [(&llama, &mistral, [40; 2]), (&qwen2, &counted, [700, 70]), (&qwen2, &listed, [700, 70])]
    {
        let expected = tiny.reference_within(&tokens, &windows);
        for chunk_tokens in [9, 150] {
            let options = Options { chunk_tokens: Some(chunk_tokens), ..Options::default() };
            assert_close(&expected, &logits(model, options, &tokens, 550), FLOAT_TOLERANCE);
        }
        assert_close(&expected, &logits(model, with("tq8"), &tokens, 550), 10.0 * FLOAT_TOLERANCE);
    }

    let mut session = Session::new(&mistral, &Options { chunk_tokens: Some(64), ..Options::default() }).unwrap();
    let sequence = session.add(&tokens, 0).unwrap().0;
    assert_eq!(session.memory().cache, 6 * LLAMA.layers * LLAMA.heads.page_elements() * 4);
    assert_refused(session.truncate(sequence, 300), "has freed keys");
    assert_eq!(session.cached_tokens(sequence).unwrap(), 700);
}
