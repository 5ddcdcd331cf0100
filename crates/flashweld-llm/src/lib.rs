//! A small engine that runs llama, qwen2, qwen3 and gemma3 models on the public ops of [`flashweld`].
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use flashweld::Device;
//! use flashweld_llm::{Chat, Event, Hub, Limits, Options, TextModel};
//!
//! let path = Hub::from_env().locate("HuggingFaceTB/SmolLM2-135M-Instruct".as_ref(), &mut |_| {})?;
//! let model = TextModel::load(&Device::cpu(None)?, &path, Some("q8_0".parse()?), &mut |_| {})?;
//!
//! let mut chat = Chat::new(model.generator(&Options::default())?, None);
//! chat.say("Why is the sky blue?", &Limits::default(), |event| {
//!     if let Event::Text(piece) = event {
//!         print!("{piece}");
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), flashweld_llm::Error>(())
//! ```

mod architecture;
mod checkpoint;
mod config;
mod engine;
mod error;
mod gguf;
mod gguf_writer;
mod hub;
mod part;
mod projections;
mod quality;
mod quantize;
mod text;

pub use architecture::Architecture;
pub use checkpoint::{Checkpoint, Synthetic};
pub use config::{Config, RopeScaling, SlidingLayers};
pub use engine::{
    Draw, MAX_CHUNK_TOKENS, MAX_CONTEXT, MAX_SEQUENCES, MemoryUse, Model, Options, SequenceId, Session, Stop,
};
pub use error::{Error, Result};
pub use hub::Hub;
pub use projections::Projections;
pub use quality::{Agreement, Perplexity, perplexity};
pub use quantize::{Quantization, Quantized, quantize, quantize_model, to_floats};
pub use text::{
    Answer, Chat, ChatTemplate, Ending, Event, Generator, Limits, Message, Prompt, TextModel, TextStream, Tokenizer,
    decode_text, read_text, unify_line_ends,
};

/// How far a download or a load has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress<'a> {
    /// The file being downloaded, or `loading`.
    pub task: &'a str,
    /// The bytes so far.
    pub done: u64,
    /// All the bytes, or 0 if that is not known.
    pub total: u64,
}
