//! A model on a device, and the sequences that run through it.

mod cache;
mod model;
mod pass;
mod plans;
mod session;

pub use model::Model;
pub use session::{MAX_CONTEXT, MAX_SEQUENCES, Options, Session, Stop};
