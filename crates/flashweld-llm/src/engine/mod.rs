//! A model on a device, and the sequences that run through it.

mod forward;
mod generate;
mod load;
mod memory;
mod model;
mod options;
mod pass;
mod plans;
mod runner;
mod scratch;
mod session;
mod step;

pub use flashweld::SequenceId;
pub use generate::Stop;
pub use memory::MemoryUse;
pub use model::Model;
pub use options::{MAX_CHUNK_TOKENS, MAX_CONTEXT, MAX_SEQUENCES, Options};
pub use session::Session;
pub use step::Draw;
