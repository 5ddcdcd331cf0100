//! Sessions: generating, sampling and limits.

use std::ops::ControlFlow;

use flashweld::{PAGE_TOKENS, Sampling, Switch, WeightType};
use flashweld_llm::{Model, Options, Session, Stop};

use crate::common::*;

fn generate(session: &mut Session<'_>, prompt: &[u32], limit: usize) -> (Vec<u32>, Stop) {
    let mut drawn = Vec::new();
    let stops = session.generate(&[prompt], limit, |_, id| {
        drawn.push(id);
        ControlFlow::Continue(())
    });
    (drawn, stops.unwrap()[0])
}

fn session(model: &Model, options: Options) -> Session<'_> {
    Session::new(model, &options).unwrap()
}

/// The tokens of the next steps of a session with one sequence.
fn steps(session: &mut Session<'_>, count: usize) -> Vec<u32> {
    let mut draws = Vec::new();
    (0..count).map(|_| session.step(&mut draws).and_then(|()| draws.remove(0).token).unwrap()).collect()
}

#[test]
fn a_layer_is_five_launches() {
    let model = Tiny::new(QWEN2, |_| WeightType::Q4_0).load(&cpu());
    let mut session = session(&model, Options::default());
    assert_eq!(session.launches_per_layer().unwrap(), 5);
    assert_eq!(session.launches_per_step().unwrap(), 5 * QWEN2.layers + 3);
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
fn a_sequence_goes_on_after_a_pause_and_from_an_earlier_token() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let options = Options { sampling: Sampling { temperature: 1.0, ..Sampling::GREEDY }, ..Options::default() };
    let whole = generate(&mut session(&model, options), &[5, 6], 10).0;
    for run_ahead in [Switch::Off, Switch::On] {
        let mut session = session(&model, Options { run_ahead, ..options });
        let (sequence, first) = session.add(&[5, 6], 0).unwrap();
        assert_eq!([vec![first], steps(&mut session, 3)].concat(), whole[..4]);
        assert_eq!(session.cached_tokens(sequence).unwrap(), 5);

        session.feed(sequence, &whole[3..5]).unwrap();
        let mut draws = Vec::new();
        session.step(&mut draws).unwrap();
        assert!(draws.is_empty());
        assert_eq!(session.prompt(sequence, &whole[5..7]).unwrap(), whole[7]);
        assert_eq!(steps(&mut session, 2), whole[8..]);

        session.truncate(sequence, 1).unwrap();
        session.resume(sequence, 6).unwrap();
        assert_eq!(steps(&mut session, 10), whole);
    }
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
    for run_ahead in [Switch::Off, Switch::On] {
        let mut session = session(&model, Options { context: Some(300), run_ahead, ..Options::default() });
        assert_eq!(session.memory().cache, page_bytes);
        generate(&mut session, &[1], PAGE_TOKENS + 1);
        assert_eq!(session.memory().cache, 2 * page_bytes);

        for len in [1, 299, 300] {
            let (drawn, stop) = generate(&mut session, &vec![1; len], usize::MAX);
            assert_eq!((drawn.len(), stop), (301 - len, Stop::ContextFull));
        }
        assert_eq!(session.memory().cache, 5 * page_bytes);
        assert_refused(session.add(&[1; 301], 0), "301 tokens do not fit in a context of 300");
    }
}

#[test]
fn meaningless_requests_are_refused() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let foreign = session(&model, Options::default()).open(0).unwrap();
    let mut session = session(&model, Options::default());
    assert_refused(session.generate(&[[]], 1, |_, _| ControlFlow::Continue(())), "empty");
    assert_refused(session.add(&[9999], 0), "token 9999");

    let sequence = session.open(0).unwrap();
    assert_refused(session.add(&[1], 0), "already holds all the sequences");
    assert_refused(session.generate(&[[1]], 1, |_, _| ControlFlow::Continue(())), "no sequences");
    assert_refused(session.score_step(&[(sequence, 1), (sequence, 2)]), "given twice");
    assert_refused(session.score_step(&[]), "at least one token");
    assert_refused(session.feed(foreign, &[1]), "not in this session");
    session.remove(sequence).unwrap();
    assert_refused(session.resume(sequence, 1), "not in this session");

    assert_refused(Session::new(&model, &Options { context: Some(usize::MAX), ..Options::default() }), "context");
    assert_refused(Session::new(&model, &Options { sequences: 0, ..Options::default() }), "sequences");
    assert_refused(Session::new(&model, &Options { chunk_tokens: Some(0), ..Options::default() }), "chunk");
}

#[test]
fn the_first_token_after_a_long_prompt_does_not_double_the_cache() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let mut session = Session::new(&model, &Options { context: Some(1 << 16), ..Options::default() }).unwrap();
    let page_bytes = session.memory().cache;
    session.add(&random_tokens(0, 64 * PAGE_TOKENS), 0).unwrap();
    assert_eq!(session.memory().cache, 64 * page_bytes);
    steps(&mut session, 1);
    assert_eq!(session.memory().cache, 80 * page_bytes);
}
