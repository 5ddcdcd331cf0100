//! Sequences that share a session, and join and leave it.

use std::{collections::BTreeMap, ops::ControlFlow};

use flashweld::{PAGE_TOKENS, Sampling, Switch, WeightType};
use flashweld_llm::{Draw, Error, Model, Options, SequenceId, Session, Stop};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::common::{reference::*, *};

const WARM: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

/// The first `len` tokens of an answer that has a session to itself.
fn answer_alone(model: &Model, prompt: &[u32], seed: u32, len: usize) -> Vec<u32> {
    let mut session = Session::new(model, &Options { sampling: WARM, ..Options::default() }).unwrap();
    let (mut answer, mut draws) = (vec![session.add(prompt, seed).unwrap().1], Vec::new());
    while answer.len() < len {
        session.step(&mut draws).unwrap();
        answer.push(draws.remove(0).token.unwrap());
    }
    answer
}

/// The logits of steps over all but the first 20 `tokens`, in one row of a batch whose others hold `filler`'s tokens.
fn logits_in_row(
    model: &Model,
    options: &Options,
    tokens: &[u32],
    row: usize,
    filler: impl Fn(usize) -> u32,
) -> Vec<f32> {
    let mut session = Session::new(model, options).unwrap();
    // It leaves its keys and values in the pages that the others then get.
    let leaver = session.open(0).unwrap();
    session.feed(leaver, &Vec::from_iter((0..5 * PAGE_TOKENS).map(&filler))).unwrap();
    session.remove(leaver).unwrap();

    let mut step = Vec::new();
    for index in 0..options.sequences {
        let (sequence, other) = (session.open(0).unwrap(), Vec::from_iter((0..(index + row) * 29 % 100).map(&filler)));
        session.feed(sequence, if index == row { &tokens[..20] } else { &other }).unwrap();
        step.push((sequence, filler(index)));
    }
    let mut logits_after = |&id: &u32| {
        step[row].1 = id;
        session.score_step(&step).unwrap()[row * vocabulary::SIZE..][..vocabulary::SIZE].to_vec()
    };
    tokens[20..].iter().flat_map(&mut logits_after).collect()
}

/// A quantized model in which token 0 makes its sequence NaN.
fn poisonous() -> Tiny {
    let mut tiny = Tiny::new(QWEN2, |_| WeightType::Q4_0);
    let mut rows = tiny.tensors["token_embd.weight"].floats();
    rows[..QWEN2.hidden].fill(f32::NAN);
    let embedding = Tensor::new(WeightType::F32, &[vocabulary::SIZE, QWEN2.hidden], &rows);
    tiny.tensors.insert("token_embd.weight".into(), embedding);
    tiny
}

#[test]
fn predictions_stay_near_floats_and_keep_their_bits_among_any_neighbours() {
    let (tiny, tokens) = (poisonous(), Vec::from_iter(random_tokens(1, 90).into_iter().map(|id| id.max(1))));
    let (model, floats) = (tiny.load(&cpu()), engine_logits(&tiny.load_dequantized(&cpu()), &tokens));
    for (sequences, padding) in [(1, Switch::Off), (3, Switch::On), (8, Switch::Off), (32, Switch::On)] {
        let options = Options { sequences, padding, ..Options::default() };
        let among_words = logits_in_row(&model, &options, &tokens, 0, |index| 1 + index as u32 % 200);
        assert_near_floats(&floats[20 * vocabulary::SIZE..], &among_words);
        let among_nans = logits_in_row(&model, &options, &tokens, sequences - 1, |_| 0);
        assert!(among_words == among_nans, "the neighbours in a batch of {sequences} changed the logits");
    }
}

#[test]
fn sequences_that_join_and_leave_at_random_draw_what_they_would_alone() {
    let model = Tiny::new(QWEN2, |_| WeightType::Q4_0).load(&cpu());
    for (case, sequences) in [3, 8, 3, 8].into_iter().enumerate() {
        let [padding, run_ahead] = [case % 3 == 0, case < 2].map(|on| if on { Switch::On } else { Switch::Off });
        let options = Options { sequences, sampling: WARM, padding, run_ahead, ..Options::default() };
        let (mut session, mut draws) = (Session::new(&model, &options).unwrap(), Vec::new());
        let mut random = Xoshiro256PlusPlus::seed_from_u64(case as u64);
        let (mut answers, mut running) = (BTreeMap::<SequenceId, (Vec<u32>, u32, Vec<u32>)>::new(), Vec::new());
        for seed in 0..600 {
            match random.random_range(0..20) {
                0 | 1 if running.len() < sequences => {
                    let prompt = random_tokens(seed.into(), random.random_range(1..150));
                    let (sequence, first) = session.add(&prompt, seed).unwrap();
                    answers.insert(sequence, (prompt, seed, vec![first]));
                    running.push(sequence);
                }
                2 if !running.is_empty() => {
                    session.remove(running.remove(random.random_range(0..running.len()))).unwrap()
                }
                _ => session.step(&mut draws).unwrap(),
            }
            for Draw { sequence, token } in draws.drain(..) {
                assert!(running.contains(&sequence));
                answers.get_mut(&sequence).unwrap().2.push(token.unwrap());
            }
        }
        assert!(answers.values().map(|(.., answer)| answer.len()).sum::<usize>() > 600);
        for (prompt, seed, answer) in answers.values() {
            assert_eq!(*answer, answer_alone(&model, prompt, *seed, answer.len()), "case {case}, seed {seed}");
        }
    }
}

#[test]
fn more_prompts_than_a_session_holds_take_turns_in_the_same_pages() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let options = Options { sequences: 3, sampling: WARM, run_ahead: Switch::On, ..Options::default() };
    let (mut session, prompts) = (Session::new(&model, &options).unwrap(), vec![random_tokens(0, 100); 12]);
    let mut answers = vec![Vec::new(); prompts.len()];
    let stops = session.generate(&prompts, 20, |index, id| {
        answers[index].push(id);
        if answers[index].len() > 3 * index { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert_eq!(stops.unwrap(), [vec![Stop::Asked; 7], vec![Stop::Limit; 5]].concat());
    for (index, answer) in answers.iter().enumerate() {
        assert_eq!(*answer, answer_alone(&model, &prompts[0], index as u32, 20.min(3 * index + 1)));
    }
    assert_ne!(answers[10], answers[11]);
    assert_eq!(session.memory().cache, 6 * LLAMA.layers * LLAMA.heads.page_elements() * 4);
}

#[test]
fn a_sequence_that_fails_is_paused_and_the_others_go_on() {
    let model = poisonous().load(&cpu());
    for run_ahead in [Switch::Off, Switch::On] {
        let options = Options { sequences: 3, context: Some(30), sampling: WARM, run_ahead, ..Options::default() };
        let (mut session, mut draws) = (Session::new(&model, &options).unwrap(), Vec::new());
        let (damaged, long) = (session.open(0).unwrap(), session.add(&[1; 27], 0).unwrap().0);
        session.resume(damaged, 0).unwrap();
        let (healthy, first) = session.add(&[1, 2], 5).unwrap();
        let (mut answer, mut failures) = (vec![first], Vec::new());
        for step in 0..10 {
            session.step(&mut draws).unwrap();
            for Draw { sequence, token } in draws.drain(..) {
                match token {
                    Ok(id) => answer.extend((sequence == healthy).then_some(id)),
                    Err(error) => failures.push((step, sequence, matches!(error, Error::NotFinite))),
                }
            }
        }
        assert_eq!(failures, [(0, damaged, true), (3, long, false)]);
        assert_eq!(answer, answer_alone(&model, &[1, 2], 5, 11));
    }
}
