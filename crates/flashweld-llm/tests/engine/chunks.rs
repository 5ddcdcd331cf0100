//! Prompts in chunks of any size, padded as on a GPU or not.

use flashweld::{Switch, WeightType};
use flashweld_llm::{Model, Options, Session};

use crate::common::{reference::*, *};

const TOKENS: usize = 600;

fn every_chunking(model: &Model) -> impl Iterator<Item = Session<'_>> {
    let options = |tokens| {
        [Switch::Off, Switch::On].map(|padding| Options { chunk_tokens: Some(tokens), padding, ..Options::default() })
    };
    [1, 7, 64, 200, 512].into_iter().flat_map(options).map(|options| Session::new(model, &options).unwrap())
}

fn score(session: &mut Session<'_>, tokens: &[u32]) -> Vec<f32> {
    let (sequence, mut logits) = (session.open(0).unwrap(), Vec::new());
    let visit = |index, row: &[f32]| {
        assert_eq!(index * row.len(), logits.len());
        logits.extend(row);
    };
    session.score(sequence, tokens, visit).unwrap();
    logits
}

#[test]
fn a_prompt_in_pieces_gives_the_references_last_logits_and_cache() {
    let (tiny, tokens) = (Tiny::floats(QWEN2), random_tokens(1, TOKENS));
    let (model, reference) = (tiny.load(&cpu()), tiny.reference(&tokens));
    let after = |len: usize| &reference[(len - 1) * vocabulary::SIZE..][..vocabulary::SIZE];
    for mut session in every_chunking(&model) {
        let sequence = session.open(0).unwrap();
        session.feed(sequence, &tokens[..37]).unwrap();
        for piece in [37..38, 38..41, 41..58, 58..TOKENS - 1] {
            assert_close(after(piece.end), &session.score_last(sequence, &tokens[piece]).unwrap(), FLOAT_TOLERANCE);
        }
        assert_close(after(TOKENS), &session.score_step(&[(sequence, tokens[TOKENS - 1])]).unwrap(), FLOAT_TOLERANCE);
    }
}

#[test]
fn predictions_stay_near_those_with_float_activations() {
    let (tiny, tokens) = (Tiny::new(QWEN2, |_| WeightType::Q4_0), random_tokens(2, TOKENS));
    let floats = engine_logits(&tiny.load_dequantized(&cpu()), &tokens);
    assert_close(&tiny.reference(&tokens), &floats, FLOAT_TOLERANCE);
    for mut session in every_chunking(&tiny.load(&cpu())) {
        assert_near_floats(&floats, &score(&mut session, &tokens));
    }
}

#[test]
fn the_scratch_depends_on_the_chunk_and_not_on_the_prompt() {
    let model = Tiny::floats(LLAMA).load(&cpu());
    let scratch = |chunk_tokens, len| {
        let options = Options { context: Some(8192), chunk_tokens: Some(chunk_tokens), ..Options::default() };
        let mut session = Session::new(&model, &options).unwrap();
        session.add(&random_tokens(0, len), 0).unwrap();
        session.memory().scratch
    };
    assert_eq!(scratch(512, 1024), scratch(512, 8192));
    assert!(scratch(64, 1024) < scratch(512, 1024) / 2);
    assert!(scratch(512, 64) < scratch(512, 1024) / 2);
}
