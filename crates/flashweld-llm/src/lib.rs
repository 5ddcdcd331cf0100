//! A small engine that runs llama and qwen2 models on the public ops of [`flashweld`].
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use flashweld::Device;
//! use flashweld_llm::{Checkpoint, Hub, Message, Model, Options, Session, Tokenizer};
//!
//! let path = Hub::from_env().locate("HuggingFaceTB/SmolLM2-135M-Instruct".as_ref(), &mut |_| {})?;
//! let tokenizer = Tokenizer::open(&path)?;
//! let model = Model::load(&Device::cpu(None)?, &Checkpoint::open(&path)?, Some("q8_0".parse()?), &mut |_| {})?;
//!
//! let prompt = tokenizer.encode_chat(&[Message { role: "user", content: "Why is the sky blue?" }])?;
//! let mut text = tokenizer.stream(&prompt);
//! Session::new(&model, &Options::default())?.generate(&[prompt], 256, |_, id| match text.push(id) {
//!     Ok(piece) if !tokenizer.is_end(id) => ControlFlow::Continue(print!("{piece}")),
//!     _ => ControlFlow::Break(()),
//! })?;
//! # Ok::<(), flashweld_llm::Error>(())
//! ```

mod checkpoint;
mod config;
mod engine;
mod error;
mod gguf;
mod hub;
mod part;
mod projections;
mod quality;
mod quantize;
mod text;

pub use checkpoint::{Checkpoint, Synthetic};
pub use config::{Config, RopeScaling};
pub use engine::{
    Draw, MAX_CHUNK_TOKENS, MAX_CONTEXT, MAX_SEQUENCES, MemoryUse, Model, Options, SequenceId, Session, Stop,
};
pub use error::{Error, Result};
pub use hub::Hub;
pub use projections::Projections;
pub use quality::{Agreement, Perplexity, perplexity};
pub use quantize::{Quantization, quantize, to_floats};
pub use text::{ChatTemplate, Message, TextStream, Tokenizer, read_text};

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
