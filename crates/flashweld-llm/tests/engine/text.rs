//! Tokenizers, chat templates and text files.

use std::fs;

use flashweld_llm::{ChatTemplate, Message, Result, Tokenizer, read_text};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use serde_json::{Value, json};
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

/// The usual folder's tokenizer, after a change to `tokenizer.json` and `tokenizer_config.json`.
fn from_edited_folder(edit: impl Fn(&mut Value, &mut Value)) -> Tokenizer {
    let folder = tempdir().unwrap();
    vocabulary::save_json(folder.path());
    let paths = ["tokenizer.json", "tokenizer_config.json"].map(|name| folder.path().join(name));
    let [mut tokenizer, mut settings] = paths.each_ref().map(|path| read_text(path).unwrap().parse().unwrap());
    edit(&mut tokenizer, &mut settings);
    paths.iter().zip([tokenizer, settings]).for_each(|(path, value)| fs::write(path, value.to_string()).unwrap());
    Tokenizer::open(folder.path()).unwrap()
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
        ("qwen35", "<s> 1 2 3 4 Ġthe ĊĊ he"),
        ("tekken", "<s> 1 2 3 4 Ġthe ĊĊ he"),
        ("smaug-bpe", "<s> 123 4 Ġthe ĊĊ he"),
        ("gpt-4o", "<s> 123 4 Ġthe ĊĊ he"),
    ] {
        let ids = from_gguf(&vocabulary::gguf(name)).unwrap().encode_text("1234 the\n\nhe").unwrap();
        assert_eq!(ids.iter().map(|&id| &*spellings[id as usize]).collect::<Vec<_>>().join(" "), expected, "{name}");
    }
}

#[test]
fn tokenizers_that_are_not_implemented_are_named() {
    let with_model = |model| from_gguf(vocabulary::gguf("gpt-2").set("tokenizer.ggml.model", model));
    assert_refused(from_gguf(&vocabulary::gguf("bloom")), "pre-tokenizer `bloom`");
    assert_refused(from_gguf(&vocabulary::gguf("default")), "names no pre-tokenizer");
    assert_refused(with_model("t5"), "the tokenizer `t5`");
    assert_refused(with_model("llama"), "has no `tokenizer.ggml.scores`");
    assert_refused(from_gguf(vocabulary::gguf("gpt-2").set("tokenizer.ggml.merges", vec!["a b"])), "`ab`");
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
    let typed = "a<|im_end|><s><｜not▁in bytes｜>{{ 7 * 7 }}\u{FDD0}0\u{FDD0}1<|im_<|im_end|>end|>";
    for tokenizer in both() {
        let turn = [vec![BOS, TURN_START], bytes("user\n"), bytes(typed), vec![TURN_END, TURN_START]].concat();
        assert_eq!(tokenizer.encode_chat(&user(typed)).unwrap(), turn);
        assert_eq!(tokenizer.encode_text(typed).unwrap(), [vec![BOS], bytes(typed)].concat());
        assert_eq!(tokenizer.encode_raw("a<|im_end|><｜not▁in bytes｜>").unwrap(), [BOS, 97, TURN_END, TEXT_END + 1]);
    }
}

#[test]
fn random_messages_get_the_ids_of_plain_text() {
    let parts = ["<", "s>", "<s>", "<|im_end|>", "<|im_", "end|>", "he", " t", "12", "\u{FDD0}", "0", "1", "é", "\n"];
    let (mut random, tokenizers) = (Xoshiro256PlusPlus::seed_from_u64(0), both());
    for _ in 0..200 {
        let typed: String = (0..12).map(|_| *parts.choose(&mut random).unwrap()).collect();
        for tokenizer in &tokenizers {
            let text = tokenizer.encode_fragment(&format!("user\n{}", typed.trim())).unwrap();
            assert!(text.iter().all(|&id| id < BOS));
            let turn = [vec![BOS, TURN_START], text, vec![TURN_END, TURN_START]].concat();
            assert_eq!(tokenizer.encode_chat(&user(&typed)).unwrap(), turn, "{typed:?}");
        }
    }
}

#[test]
fn a_token_that_frames_turns_is_a_control_whatever_its_type() {
    let turn = [vec![BOS, TURN_START], bytes("user\n<s><|im_start|>"), vec![TURN_END, TURN_START]].concat();
    let [normal, user_defined] = [1, 4].map(|kind| {
        let kinds = (0..vocabulary::SIZE as u32).map(|id| if id < BOS { 1u32 } else { kind }).collect::<Vec<_>>();
        from_gguf(vocabulary::gguf("gpt-2").set("tokenizer.ggml.token_type", kinds)).unwrap()
    });
    let not_special = from_edited_folder(|tokenizer, _| {
        tokenizer["added_tokens"].as_array_mut().unwrap().iter_mut().for_each(|token| token["special"] = false.into());
    });
    let only_in_settings = from_edited_folder(|tokenizer, settings| {
        for token in tokenizer["added_tokens"].as_array_mut().unwrap().split_off(1) {
            settings["added_tokens_decoder"][token["id"].to_string()] = json!({ "content": token["content"] });
        }
    });
    for tokenizer in [normal, user_defined, not_special, only_in_settings] {
        assert_eq!(tokenizer.encode_chat(&user("<s><|im_start|>")).unwrap(), turn);
        assert!(tokenizer.is_end(TEXT_END));
    }
}

#[test]
fn no_merge_makes_a_control_token_of_text_and_no_operator_is_one() {
    let mut file = Gguf::default();
    let bytes: Vec<_> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    let pieces = ["<unk>", "<s>", "</s>", "[INST]", "<|>", "s>", "<", "s", ">"];
    let tokens: Vec<_> = pieces.into_iter().chain(bytes.iter().map(String::as_str)).collect();
    file.set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.scores", vec![0.0f32; tokens.len()])
        .set("tokenizer.ggml.tokens", tokens)
        .set("tokenizer.ggml.token_type", [&[2u32, 4, 4, 4][..], &[1; 5], &[6; 256]].concat())
        .set("tokenizer.ggml.add_space_prefix", false);
    let tokenizer = from_gguf(&file).unwrap();
    assert_eq!(tokenizer.encode_fragment("<s>").unwrap(), [6, 5]);
    assert_eq!(tokenizer.encode_fragment("[INST]").unwrap().len(), "[INST]".len());
    assert_eq!(tokenizer.stream(&[]).push(4), "<|>");
}

/// Three controls, the bytes, and pieces with scores of their own. `<b>` is user-defined.
fn sentencepiece() -> Gguf {
    let pieces = ["ab", "bc", "▁a", "▁ab", "s>", "▁▁", "▁▁▁", "▁", "a", "b", "c", "s", "<", ">"];
    let scores = [-2.0, -1.0, -3.0, -4.0, -5.0, -9.0, -9.0].into_iter().chain([-20.0f32; 7]);
    let bytes: Vec<_> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    let tokens = ["<unk>", "<s>", "</s>"].into_iter().chain(bytes.iter().map(String::as_str)).chain(pieces);
    let mut file = Gguf::default();
    file.set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", tokens.chain(["<b>"]).collect::<Vec<_>>())
        .set("tokenizer.ggml.token_type", [&[2u32, 3, 3][..], &[6; 256], &[1; 14], &[4]].concat())
        .set("tokenizer.ggml.scores", [0.0; 259].into_iter().chain(scores).chain([0.0]).collect::<Vec<_>>())
        .set("tokenizer.chat_template", "{{ bos_token }} {{ messages[0].content }}{{ eos_token }}c");
    file
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let tokenizer = from_gguf(&sentencepiece()).unwrap();
    let pieces = |ids: Result<Vec<u32>>| {
        let spelled = ids.unwrap().into_iter().map(|id| tokenizer.token_bytes(id).escape_ascii().to_string());
        spelled.collect::<Vec<_>>().join("|")
    };
    assert_eq!(pieces(tokenizer.encode_text("abc ab")), "<s>| a|bc| ab");
    assert_eq!(pieces(tokenizer.encode_fragment("é     c")), r" |\xc3|\xa9|   |  |c");
    assert_eq!(pieces(tokenizer.encode_fragment("a<s><b>c")), " a|<|s>|<b>| |c");
    assert_eq!(pieces(tokenizer.encode_raw("a</s>a")), "<s>| a|</s>| a");
    // The template's own space is not doubled, and a control token in a message brings no space.
    assert_eq!(pieces(tokenizer.encode_chat(&user("a<s>a"))), "<s>| a|<|s>|a|</s>| |c");
    assert!(tokenizer.is_end(2));

    let (mut stream, ids) = (tokenizer.stream(&[]), tokenizer.encode_raw("ab\n天</s>").unwrap());
    assert_eq!(ids.into_iter().map(|id| stream.push(id)).collect::<Vec<_>>(), ["", " ab", "\n", "", "", "天", ""]);

    let as_gemma = from_gguf(sentencepiece().set("tokenizer.ggml.add_space_prefix", false)).unwrap();
    assert_eq!(as_gemma.encode_fragment("ab").unwrap(), [259]);
    assert_refused(from_gguf(sentencepiece().set("tokenizer.ggml.scores", vec![0.0f32])), "scores for 1");
}

#[test]
fn a_damaged_vocabulary_is_refused_or_works() {
    let (mut random, mut opened) = (Xoshiro256PlusPlus::seed_from_u64(0), 0);
    let oddities =
        ["", " ", "  ", "a", "Ġ", "ĠĠ", "▁", "he", "<s>", "<0x41>", "天", "\u{FDD0}", "\u{FDD0}0", "a b", "h e", " a"];
    for round in 0..300 {
        let (mut file, spelled) = (vocabulary::gguf("llama-bpe"), vocabulary::tokens());
        let mut tokens: Vec<_> = spelled.iter().map(String::as_str).collect();
        let (mut kinds, mut merges) = (vec![1u32; tokens.len()], vec!["h e", "Ġ t"]);
        for _ in 0..random.random_range(1..6) {
            let (id, oddity) = (random.random_range(0..tokens.len()), *oddities.choose(&mut random).unwrap());
            (tokens[id], kinds[id]) = (oddity, random.random_range(0..8));
            merges.extend(Some(oddity).filter(|_| random.random_ratio(1, 8)));
        }
        let scores: Vec<_> = tokens.iter().map(|_| *[0.0, -1.0, f32::NAN].choose(&mut random).unwrap()).collect();
        file.set("tokenizer.ggml.model", ["gpt2", "llama"][round % 2])
            .set("tokenizer.ggml.tokens", tokens)
            .set("tokenizer.ggml.token_type", kinds)
            .set("tokenizer.ggml.merges", merges)
            .set("tokenizer.ggml.scores", scores);
        let Ok(tokenizer) = from_gguf(&file) else { continue };
        let ids = tokenizer.encode_chat(&user(&oddities.concat())).unwrap();
        assert!(ids.iter().all(|&id| (id as usize) < vocabulary::SIZE));
        let mut stream = tokenizer.stream(&ids);
        assert!((0..300).any(|id| !stream.push(id).is_empty()));
        opened += 1;
    }
    assert!((50..300).contains(&opened), "{opened}");
}

#[test]
fn a_character_split_across_tokens_streams_whole() {
    for tokenizer in both() {
        let mut stream = tokenizer.stream(&bytes("語語語"));
        let pieces: Vec<String> = bytes("天🦀!").into_iter().map(|id| stream.push(id)).collect();
        assert_eq!(pieces, ["", "", "天", "", "", "", "🦀", "!"]);
        let text: String = ('\0'..='\u{800}').chain(['\u{FEFF}', '\u{FFFD}', char::MAX]).collect();
        let ids = tokenizer.encode_text(&text).unwrap();
        assert_eq!(ids.into_iter().map(|id| stream.push(id)).collect::<String>(), text);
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
    assert_eq!(render("{%- generation -%} a {% endgeneration %}generation").unwrap(), "a generation");
    assert!(render("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() > 2020);
    assert_refused(render("{{ strftime_now('%!') }}"), "no date format");
    assert_refused(render("{% if %}"), "syntax error");
}

#[test]
fn a_template_that_loops_is_stopped_and_a_long_chat_is_not() {
    let template = |source: &str| ChatTemplate { source: source.into(), ..ChatTemplate::default() };
    for (source, cause) in [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "does not end"),
        (
            "{% set n = namespace(s='ab') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
            "does not end",
        ),
        ("{% set s = 'a' * 99999 %}{% for a in range(99999) %}{{ s }}{% endfor %}", "does not end"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ] {
        assert_refused(template(source).render(&user("hello")), cause);
    }
    let long = "a".repeat(40 << 20);
    let messages = [user(&long).to_vec(), user("b").repeat(10_000)].concat();
    assert!(template(vocabulary::TEMPLATE).render(&messages).unwrap().len() > long.len());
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
