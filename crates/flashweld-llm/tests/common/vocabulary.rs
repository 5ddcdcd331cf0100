//! A byte-level BPE vocabulary: token `b` is byte `b`, then come a few merges, then the control tokens.

use std::{fs, path::Path};

use serde_json::{Map, json};

use super::gguf::Gguf;

const MERGES: [&str; 7] = ["h e", "Ġ t", "Ġt he", "1 2", "12 3", "123 4", "Ċ Ċ"];
const CONTROLS: [&str; 5] = ["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<｜not▁in bytes｜>"];
pub const BOS: u32 = 256 + MERGES.len() as u32;
pub const TURN_START: u32 = BOS + 1;
pub const TURN_END: u32 = BOS + 2;
pub const TEXT_END: u32 = BOS + 3;
pub const SIZE: usize = BOS as usize + CONTROLS.len();
pub const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content | trim }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}";

/// Printable bytes are spelled as themselves, and the others as the characters from U+0100 on.
pub fn tokens() -> Vec<String> {
    let mut stand_ins = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    };
    (0..=255).map(spell).chain(MERGES.map(|merge| merge.replace(' ', ""))).chain(CONTROLS.map(String::from)).collect()
}

/// A file with nothing but the tokenizer.
pub fn gguf(pre_tokenizer: &str) -> Gguf {
    let mut file = Gguf::default();
    file.set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", pre_tokenizer)
        .set("tokenizer.ggml.tokens", tokens().iter().map(String::as_str).collect::<Vec<_>>())
        .set(
            "tokenizer.ggml.token_type",
            (0..SIZE as u32).map(|id| if id < BOS { 1u32 } else { 3 }).collect::<Vec<_>>(),
        )
        .set("tokenizer.ggml.merges", MERGES.to_vec())
        .set("tokenizer.ggml.bos_token_id", BOS)
        .set("tokenizer.ggml.eos_token_id", TURN_END)
        .set("tokenizer.ggml.add_bos_token", true)
        .set("tokenizer.chat_template", TEMPLATE);
    file
}

/// Saves the same tokenizer as transformers does. Its post-processor adds BOS, and it asks for truncation.
pub fn save_json(folder: &Path) {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let added = (BOS..).zip(CONTROLS).map(|(id, content)| {
        json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false,
                "rstrip": false, "normalized": false })
    });
    let [bos, first, second] = [("SpecialToken", "<s>"), ("Sequence", "A"), ("Sequence", "B")]
        .map(|(kind, id)| json!({ kind: { "id": id, "type_id": 0 } }));
    let vocabulary: Map<_, _> = tokens().into_iter().zip((0..BOS).map(Into::into)).collect();
    let tokenizer = json!({
        "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": bytes, "decoder": bytes,
        "truncation": { "direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0 },
        "post_processor": {
            "type": "TemplateProcessing", "single": [bos, first], "pair": [bos, first, second],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [BOS], "tokens": ["<s>"] } },
        },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": MERGES },
    });
    let settings = json!({ "bos_token": { "content": "<s>" }, "eos_token": "<|im_end|>", "chat_template": TEMPLATE });
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("tokenizer_config.json"), settings.to_string()).unwrap();
}
