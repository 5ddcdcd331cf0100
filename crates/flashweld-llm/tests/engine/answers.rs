//! Answers as text: the generator and the chat.

use std::ops::ControlFlow;

use flashweld::Sampling;
use flashweld_llm::{Answer, Chat, Ending, Event, Generator, Limits, Options, Prompt, TextModel};
use tempfile::tempdir;

use crate::common::{gguf::Gguf, *};

const SAMPLING: Sampling = Sampling { temperature: 1.0, seed: 3, ..Sampling::GREEDY };

/// A model that only writes lower-case letters, so that its answers never end, and are the same when they are read.
fn speller() -> Gguf {
    let mut tiny = Tiny::floats(LLAMA);
    let mut rows = tiny.tensors["output.weight"].floats();
    for (id, row) in rows.chunks_mut(LLAMA.hidden).enumerate() {
        row[0] = if (b'i'..=b'z').map(usize::from).any(|letter| letter == id) { 2.0 } else { -20.0 };
    }
    let mut embeddings = tiny.tensors["token_embd.weight"].floats();
    embeddings.chunks_mut(LLAMA.hidden).for_each(|row| row[0] = 9.0);
    for (name, floats) in [("output.weight", rows), ("token_embd.weight", embeddings)] {
        let tensor = tiny.tensors.get_mut(name).unwrap();
        *tensor = Tensor::new(tensor.weight_type, &tensor.dimensions, &floats);
    }
    let mut file = tiny.gguf();
    let template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>";
    file.set("tokenizer.chat_template", template);
    file
}

fn open(file: &Gguf) -> TextModel {
    let folder = tempdir().unwrap();
    TextModel::load(&cpu(), &file.save(&folder.path().join("tiny.gguf")), None, &mut |_| {}).unwrap()
}

fn generator(model: &TextModel, context: usize) -> Generator<'_> {
    let options = Options { context: Some(context), chunk_tokens: Some(64), sampling: SAMPLING, ..Options::default() };
    model.generator(&options).unwrap()
}

fn at_most(tokens: usize) -> Limits {
    Limits { tokens, ..Limits::default() }
}

fn go_on(_: Event<'_>) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

#[test]
fn a_chat_reads_only_its_new_turn_and_answers_as_from_nothing() {
    let model = open(&speller());
    let mut chat = Chat::new(generator(&model, 1024), Some("be brief"));
    let mut known = 0;
    for question in ["a".repeat(100), "why?".into(), "b".repeat(70)] {
        let answer = chat.say(&question, &at_most(30), go_on).unwrap();
        assert_eq!((answer.cached_tokens, answer.ending), (known, Ending::Limit));
        known += answer.read_tokens + 29;

        let messages = chat.messages();
        let (last, asked) = messages.split_last().unwrap();
        let fresh = generator(&model, 1024).generate(Prompt::Chat(asked), &at_most(30), go_on).unwrap();
        assert_eq!((&*fresh.text, fresh.text.len()), (last.content, 30));
    }
    chat.clear();
    assert_eq!(chat.say("c", &at_most(1), go_on).unwrap().cached_tokens, "be brief".len() + 4);
}

#[test]
fn going_back_past_a_sliding_window_reads_the_prompt_again() {
    let model = open(speller().set("llama.attention.sliding_window", 8u32));
    let (mut used, long, short) = (generator(&model, 1024), "ab".repeat(400), "ab".repeat(100));
    used.generate(Prompt::Text(&long), &at_most(5), go_on).unwrap();
    let [again, fresh] =
        [used, generator(&model, 1024)].map(|mut each| each.generate(Prompt::Text(&short), &at_most(20), go_on));
    assert_eq!(again.unwrap().text, fresh.unwrap().text);
}

#[test]
fn an_answer_ends_before_the_first_stop_string_and_loses_nothing_else() {
    let model = open(&speller());
    let mut generator = generator(&model, 1024);
    let mut answer = |stops: &[&str]| {
        let (limits, mut streamed) =
            (Limits { tokens: 40, stops: stops.iter().map(|&s| s.into()).collect() }, String::new());
        let watch = |event: Event<'_>| {
            if let Event::Text(piece) = event {
                streamed += piece;
            }
            ControlFlow::Continue(())
        };
        let Answer { text, ending, .. } = generator.generate(Prompt::Raw("abc"), &limits, watch).unwrap();
        assert_eq!(streamed, text);
        (text, ending)
    };
    let (whole, _) = answer(&[]);
    assert_eq!(answer(&[&whole[30..], &whole[10..15], &whole[12..15]]), (whole[..10].into(), Ending::StopString));
    assert_eq!(answer(&[&format!("{}!", &whole[5..9]), &format!("{}!", &whole[35..])]), (whole, Ending::Limit));
    assert_refused(
        generator.generate(Prompt::Raw("abc"), &Limits { tokens: 1, stops: vec!["".into()] }, go_on),
        "empty",
    );
}

#[test]
fn a_chat_goes_on_after_an_interruption_and_a_full_context() {
    let model = open(&speller());
    let mut chat = Chat::new(generator(&model, 300), None);
    let stop_if = |stop: bool| if stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let question = "a".repeat(200);

    let unread = chat.say(&question, &at_most(9), |event| stop_if(matches!(event, Event::Reading { done: 128, .. })));
    assert_eq!((unread.unwrap().ending, chat.messages().len()), (Ending::Interrupted, 0));
    let cut = chat.say(&question, &at_most(9), |event| stop_if(matches!(event, Event::Text(_)))).unwrap();
    assert_eq!((cut.ending, cut.cached_tokens, cut.text.len()), (Ending::Interrupted, 128, 1));

    assert_refused(chat.say(&question, &at_most(9), go_on), "do not fit in a context of 300");
    assert_eq!(chat.messages().len(), 2);
    let full = chat.say("b", &at_most(999), go_on).unwrap();
    assert_eq!((full.ending, full.cached_tokens + full.read_tokens + full.drawn_tokens), (Ending::ContextFull, 301));
}
