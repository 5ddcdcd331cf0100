//! Sessions: chunks, batches, sampling and limits.

use std::ops::ControlFlow;

use flashweld::{PAGE_TOKENS, Sampling, WeightType};
use flashweld_llm::{Model, Options, Session, Stop};

use crate::common::{reference::*, *};

fn generate(session: &mut Session<'_>, prompt: &[u32], limit: usize) -> (Vec<u32>, Stop) {
    let mut drawn = Vec::new();
    let stop = session.generate(&[prompt], limit, |tokens| {
        drawn.extend(tokens);
        ControlFlow::Continue(())
    });
    (drawn, stop.unwrap())
}

fn session(model: &Model, options: Options) -> Session<'_> {
    Session::new(model, &options).unwrap()
}

#[test]
fn a_layer_is_five_launches() {
    let model = Tiny::new(QWEN2, |_| WeightType::Q4_0).load(&cpu());
    let mut session = session(&model, Options::default());
    assert_eq!(session.launches_per_layer(), 5);
    assert_eq!(session.launches_per_step().unwrap(), 5 * QWEN2.layers + 3);
}

#[test]
fn a_prompt_in_chunks_of_any_size_is_the_same_as_token_by_token() {
    let (model, tokens) = (Tiny::floats(QWEN2).load(&cpu()), random_tokens(1, 150));
    let mut stepwise = session(&model, Options::default());
    let expected = tokens.iter().map(|&id| stepwise.step(&[id]).unwrap()).reduce(|_, later| later).unwrap();
    for chunk_tokens in [1, 3, 16, 200] {
        let mut chunked = session(&model, Options { chunk_tokens, ..Options::default() });
        chunked.feed(0, &tokens[..37]).unwrap();
        chunked.feed(0, &tokens[37..149]).unwrap();
        assert_close(&expected, &chunked.step(&tokens[149..]).unwrap(), FLOAT_TOLERANCE / 10.0);
    }
}

#[test]
fn a_sequence_in_a_batch_is_the_same_as_alone() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let prompts = [1, 70, 20, 63, 130].map(|len| random_tokens(len as u64, len));
    let mut together = vec![Vec::new(); prompts.len()];
    let mut batch = session(&model, Options { sequences: prompts.len(), ..Options::default() });
    let collect = |tokens: &[u32]| {
        together.iter_mut().zip(tokens).for_each(|(sequence, &id)| sequence.push(id));
        ControlFlow::Continue(())
    };
    batch.generate(&prompts, 70, collect).unwrap();
    let logits = batch.step(&[9; 5]).unwrap();
    for ((prompt, drawn), logits) in prompts.iter().zip(together).zip(logits.chunks(vocabulary::SIZE)) {
        let mut alone = session(&model, Options::default());
        assert_eq!(generate(&mut alone, prompt, 70).0, drawn);
        assert_close(&alone.step(&[9]).unwrap(), logits, FLOAT_TOLERANCE / 10.0);
    }
}

#[test]
fn greedy_generation_feeds_each_token_to_the_next_step() {
    let (tiny, prompt) = (Tiny::floats(LLAMA), random_tokens(2, 60));
    let (drawn, stop) = generate(&mut session(&tiny.load(&cpu()), Options::default()), &prompt, 12);
    assert_eq!((drawn.len(), stop), (12, Stop::Limit));
    let logits = tiny.reference(&[prompt, drawn.clone()].concat());
    for (row, id) in logits.chunks(vocabulary::SIZE).skip(59).zip(drawn) {
        assert!(row.iter().all(|&logit| logit < row[id as usize] + 0.01), "token {id} is not the likeliest");
    }
}

#[test]
fn generation_goes_on_from_where_it_was_stopped() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let whole = generate(&mut session(&model, Options::default()), &[5, 6], 10).0;
    let mut interrupted = session(&model, Options::default());
    assert_eq!(interrupted.generate(&[[5, 6]], 10, |_| ControlFlow::Break(())).unwrap(), Stop::Asked);
    assert_eq!(interrupted.lengths().collect::<Vec<_>>(), [2]);
    assert_eq!(generate(&mut interrupted, &whole[..1], 9).0, whole[1..]);
    interrupted.truncate(1);
    assert_eq!(generate(&mut interrupted, &[6], 10).0, whole);
}

#[test]
fn a_seed_fixes_the_draws() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let draws = |sampling| generate(&mut session(&model, Options { sampling, ..Options::default() }), &[1], 30).0;
    let warm = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    assert_eq!(draws(warm), draws(warm));
    assert_ne!(draws(warm), draws(Sampling { seed: 1, ..warm }));
    assert_eq!(draws(Sampling { top_k: 1, ..warm }), draws(Sampling::GREEDY));
}

#[test]
fn the_cache_grows_with_use_and_stops_at_the_context() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let page_bytes = LLAMA.layers * LLAMA.heads.page_elements() * 4;
    let mut session = session(&model, Options { context: Some(300), ..Options::default() });
    assert_eq!(session.cache_bytes(), page_bytes);
    generate(&mut session, &[1], PAGE_TOKENS + 1);
    assert_eq!(session.cache_bytes(), 2 * page_bytes);

    let (drawn, stop) = generate(&mut session, &[1], usize::MAX);
    assert_eq!((drawn.len(), stop), (300 - 65, Stop::ContextFull));
    assert_eq!(session.cache_bytes(), 5 * page_bytes);
    assert_refused(session.feed(0, &[1]), "301 tokens do not fit in a context of 300");
}

#[test]
fn meaningless_requests_are_refused() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let mut session = session(&model, Options::default());
    assert_refused(session.generate(&[[]], 1, |_| ControlFlow::Continue(())), "empty");
    assert_refused(session.step(&[1, 2]), "2 prompts were given for 1");
    assert_refused(session.step(&[9999]), "token 9999");
    assert_refused(session.feed(1, &[1]), "no sequence 1");
    assert_refused(Session::new(&model, &Options { context: Some(usize::MAX), ..Options::default() }), "context");
    assert_refused(Session::new(&model, &Options { sequences: 0, ..Options::default() }), "sequences");
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let mut tiny = Tiny::floats(LLAMA);
    let damaged = Tensor::new(WeightType::F32, &[LLAMA.hidden], &[f32::NAN; LLAMA.hidden]);
    tiny.tensors.insert("output_norm.weight".into(), damaged);
    assert_refused(session(&tiny.load(&cpu()), Options::default()).step(&[1]), "not numbers");
}

#[test]
fn the_first_token_after_a_long_prompt_does_not_double_the_cache() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let mut session = Session::new(&model, &Options { context: Some(1 << 16), ..Options::default() }).unwrap();
    let page_bytes = session.cache_bytes();
    session.feed(0, &random_tokens(0, 64 * flashweld::PAGE_TOKENS)).unwrap();
    assert_eq!(session.cache_bytes(), 64 * page_bytes);
    session.step(&[1]).unwrap();
    assert_eq!(session.cache_bytes(), 80 * page_bytes);
}
