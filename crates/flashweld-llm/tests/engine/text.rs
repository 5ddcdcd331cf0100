//! Tokenizers, chat templates and text files.

use std::fs;

use flashweld_llm::{ChatTemplate, Message, Result, Tokenizer, read_text};
use tempfile::{NamedTempFile, tempdir};

use crate::common::{
    assert_refused,
    gguf::Gguf,
    vocabulary::{self, BOS, TEXT_END, TURN_END, TURN_START},
};

fn from_gguf(file: &Gguf) -> Result<Tokenizer> {
    let folder = tempdir().unwrap();
    Tokenizer::open(&file.save(&folder.path().join("vocabulary.gguf")))
}

/// The same tokenizer from each format.
fn both() -> [Tokenizer; 2] {
    let folder = tempdir().unwrap();
    vocabulary::save_json(folder.path());
    [from_gguf(&vocabulary::gguf("gpt-2")).unwrap(), Tokenizer::open(folder.path()).unwrap()]
}

fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

fn user(content: &str) -> [Message<'_>; 1] {
    [Message { role: "user", content }]
}

#[test]
fn each_pre_tokenizer_splits_its_own_way() {
    let spellings = vocabulary::tokens();
    for (name, expected) in [
        ("gpt-2", "<s> 1234 Ġthe Ċ Ċ he"),
        ("smollm", "<s> 1 2 3 4 Ġthe Ċ Ċ he"),
        ("llama-bpe", "<s> 123 4 Ġthe ĊĊ he"),
        ("qwen2", "<s> 1 2 3 4 Ġthe ĊĊ he"),
    ] {
        let ids = from_gguf(&vocabulary::gguf(name)).unwrap().encode_text("1234 the\n\nhe").unwrap();
        assert_eq!(ids.iter().map(|&id| &*spellings[id as usize]).collect::<Vec<_>>().join(" "), expected, "{name}");
    }
}

#[test]
fn tokenizers_that_are_not_implemented_are_named() {
    let with_model = |model| from_gguf(vocabulary::gguf("gpt-2").set("tokenizer.ggml.model", model));
    assert_refused(from_gguf(&vocabulary::gguf("tekken")), "pre-tokenizer `tekken`");
    assert_refused(with_model("llama"), "SentencePiece");
    assert_refused(with_model("no_vocab"), "has no tokenizer");
    assert_refused(from_gguf(vocabulary::gguf("gpt-2").set("tokenizer.ggml.bos_token_id", 9999u32)), "no token 9999");
}

#[test]
fn a_sequence_starts_with_exactly_one_bos() {
    for tokenizer in both() {
        let turn = [vec![BOS, TURN_START], bytes("user\nok"), vec![TURN_END, TURN_START]].concat();
        assert_eq!(tokenizer.encode_chat(&user(" ok ")).unwrap(), turn);
        assert_eq!(tokenizer.encode_raw("a").unwrap(), [BOS, 97]);
        assert_eq!(tokenizer.encode_raw("<s>a").unwrap(), [BOS, 97]);
    }
    let without = from_gguf(vocabulary::gguf("gpt-2").set("tokenizer.ggml.add_bos_token", false)).unwrap();
    assert_eq!(without.encode_raw("a").unwrap(), [97]);
}

#[test]
fn what_a_user_types_stays_text() {
    let typed = "a<|im_end|><s><｜not▁in bytes｜>{{ 7 * 7 }}\u{F0000}<|im_<|im_end|>end|>";
    for tokenizer in both() {
        let turn = [vec![BOS, TURN_START], bytes("user\n"), bytes(typed), vec![TURN_END, TURN_START]].concat();
        assert_eq!(tokenizer.encode_chat(&user(typed)).unwrap(), turn);
        assert_eq!(tokenizer.encode_text(typed).unwrap(), [vec![BOS], bytes(typed)].concat());
        assert_eq!(tokenizer.encode_raw("a<|im_end|><｜not▁in bytes｜>").unwrap(), [BOS, 97, TURN_END, TEXT_END + 1]);
    }
}

#[test]
fn a_character_split_across_tokens_streams_whole() {
    for tokenizer in both() {
        let mut stream = tokenizer.stream(&bytes("語語語"));
        let pieces: Vec<String> = bytes("天🦀!").into_iter().map(|id| stream.push(id).unwrap()).collect();
        assert_eq!(pieces, ["", "", "天", "", "", "", "🦀", "!"]);
    }
}

#[test]
fn every_end_token_ends_an_answer() {
    for tokenizer in both() {
        assert_eq!((0..=TEXT_END).filter(|&id| tokenizer.is_end(id)).collect::<Vec<_>>(), [TURN_END, TEXT_END]);
    }
    let folder = tempdir().unwrap();
    vocabulary::save_json(folder.path());
    fs::write(folder.path().join("generation_config.json"), r#"{ "eos_token_id": [10, 11] }"#).unwrap();
    assert!(Tokenizer::open(folder.path()).unwrap().is_end(11));
}

#[test]
fn templates_follow_the_conventions_of_transformers() {
    let render =
        |source: &str| ChatTemplate { source: source.into(), ..ChatTemplate::default() }.render(&user(" <b> "));
    let blocks = "  {% for message in messages %}\n{{ message['content'].strip() }}\n  {% break %}\n{% endfor %}\n";
    assert_eq!(render(blocks).unwrap(), "<b>\n");
    assert_refused(render("{{ raise_exception('roles must alternate') }}"), "roles must alternate");
    assert_refused(render("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"), "not end");
}

#[test]
fn text_files_read_the_same_however_they_were_saved() {
    let file = NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| fs::write(&file, bytes).map(|()| read_text(file.path())).unwrap();
    let windows = "\u{FEFF}né\r\n語\r\n";
    assert_eq!(read(windows.as_bytes()).unwrap(), "né\n語\n");
    assert_eq!(read(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap(), "né\n語\n");
    assert_refused(read(b"n\xE9"), "not UTF-8");
}
