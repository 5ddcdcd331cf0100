//! The ways through the engine that `check model` takes with the same tokens.

use std::ops::ControlFlow;

use flashweld::{KvFormat, PAGE_TOKENS, Sampling, Switch};
use flashweld_llm::{Model, Options, Result, SequenceId, Session};

use super::source::fixed_tokens;

/// The tokens of a check: a chunk of 512, and a tail that a GPU pads.
pub const TOKENS: usize = 600;
/// The prompts with which a sequence in a batch starts, one after another. Steps take the rest of its tokens.
const PROMPTS: [usize; 6] = [1, 3, 9, 37, 130, 290];
/// Enough for the cache to grow while steps are in flight.
const DRAWS: usize = PAGE_TOKENS + 6;
/// A greedy model soon repeats itself, which would hide a step that is lost.
pub const UNFILTERED: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

/// Logits, each with the index of the token that it follows.
pub type Predictions = Vec<(usize, Vec<f32>)>;

/// A model, with the format of its cache.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub model: &'a Model,
    pub kv: KvFormat,
}

fn start(Subject { model, kv }: Subject<'_>, options: Options) -> Result<Session<'_>> {
    Session::new(model, &Options { context: Some(model.config().default_context().max(TOKENS)), kv, ..options })
}

/// Tokens that the model draws itself. They are like the text that it meets in use, and need no tokenizer.
pub fn own_text(subject: Subject<'_>) -> Result<Vec<u32>> {
    let prompt = fixed_tokens(subject.model.config(), 0, 1);
    let (mut session, mut tokens) =
        (start(subject, Options { sampling: UNFILTERED, ..Options::default() })?, prompt.clone());
    session.generate(&[prompt], TOKENS - 1, |_, id| {
        tokens.push(id);
        ControlFlow::Continue(())
    })?;
    Ok(tokens)
}

/// Takes the tokens before `steps_from` in chunks, and the rest in decode steps.
pub fn alone(
    subject: Subject<'_>,
    tokens: &[u32],
    chunk_tokens: Option<usize>,
    steps_from: usize,
) -> Result<Predictions> {
    let (mut session, mut predictions) = (start(subject, Options { chunk_tokens, ..Options::default() })?, Vec::new());
    let sequence = session.open(0)?;
    session.score(sequence, &tokens[..steps_from], |index, logits| predictions.push((index, logits.to_vec())))?;
    for (index, &id) in tokens.iter().enumerate().skip(steps_from) {
        predictions.push((index, session.score_step(&[(sequence, id)])?));
    }
    Ok(predictions)
}

/// Takes the tokens in prompts, and then in steps among neighbours, which leave and are replaced meanwhile. `variant`
/// changes the neighbours' tokens and lengths, the sequence's row, and how many rows are empty.
pub fn in_batch(subject: Subject<'_>, tokens: &[u32], sequences: usize, variant: usize) -> Result<Predictions> {
    let (config, mut session) = (subject.model.config(), start(subject, Options { sequences, ..Options::default() })?);
    let join = |session: &mut Session<'_>, number: usize| -> Result<SequenceId> {
        let (neighbour, number) = (session.open(0)?, 1 + 2 * number + variant);
        session.feed(neighbour, &fixed_tokens(config, number, number * 23 % 90))?;
        Ok(neighbour)
    };
    let mut neighbours: Vec<_> = (1..sequences).map(|number| join(&mut session, number)).collect::<Result<_>>()?;

    let (sequence, mut predictions, mut taken) = (session.open(0)?, Vec::new(), 0);
    for len in PROMPTS {
        predictions.push((taken + len - 1, session.score_last(sequence, &tokens[taken..taken + len])?));
        taken += len;
    }
    for (index, &id) in tokens.iter().enumerate().skip(taken) {
        if index % 16 == variant && !neighbours.is_empty() {
            session.remove(neighbours.remove(0))?;
            neighbours.push(join(&mut session, index)?);
        }
        let stepping = neighbours.len() - variant * index % sequences;
        let mut step = Vec::from_iter(neighbours.iter().copied().zip(fixed_tokens(config, index + variant, stepping)));
        let row = variant * stepping;
        step.insert(row, (sequence, id));
        let logits = session.score_step(&step)?;
        predictions.push((index, logits[row * config.vocabulary..][..config.vocabulary].to_vec()));
    }
    Ok(predictions)
}

/// The answers to more prompts than a session holds: drawn together with steps overlapping, and then each on its own,
/// one step at a time.
pub fn answers(subject: Subject<'_>, sequences: usize) -> Result<[Vec<Vec<u32>>; 2]> {
    let options = Options { sequences, sampling: UNFILTERED, ..Options::default() };
    let prompts = Vec::from_iter(
        (0..2 * sequences).map(|index| fixed_tokens(subject.model.config(), index, 1 + index * 11 % 50)),
    );
    let length = |index: usize| DRAWS - index * 13 % PAGE_TOKENS;

    let mut together = vec![Vec::new(); prompts.len()];
    start(subject, Options { run_ahead: Switch::On, ..options })?.generate(&prompts, DRAWS, |index, id| {
        together[index].push(id);
        if together[index].len() < length(index) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;

    let (mut session, mut draws) = (start(subject, Options { run_ahead: Switch::Off, ..options })?, Vec::new());
    let singly = prompts.iter().enumerate().map(|(index, prompt)| {
        let (sequence, first) = session.add(prompt, index as u32)?;
        let mut answer = vec![first];
        for _ in 1..length(index) {
            session.step(&mut draws)?;
            answer.extend(draws.pop().map(|draw| draw.token).transpose()?);
        }
        session.remove(sequence).map(|()| answer)
    });
    Ok([together, singly.collect::<Result<_>>()?])
}

/// Replays the step after a prompt, and counts the replays that match its first run. Two tokens take turns at the same
/// position, since a kernel that starts too early would otherwise find the right values left by the last replay.
pub fn identical_replays(subject: Subject<'_>, prompt: &[u32], replays: usize) -> Result<usize> {
    let mut session = start(subject, Options::default())?;
    let sequence = session.open(0)?;
    session.feed(sequence, prompt)?;
    let mut bits = |turn: usize| -> Result<Vec<u32>> {
        session.truncate(sequence, prompt.len())?;
        Ok(session.score_step(&[(sequence, prompt[turn])])?.into_iter().map(f32::to_bits).collect())
    };
    let first = [bits(0)?, bits(1)?];
    (0..replays).map(|replay| Ok(usize::from(bits(replay % 2)? == first[replay % 2]))).sum()
}
