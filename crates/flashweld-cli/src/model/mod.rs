//! The commands that run a model.

pub mod bench;
pub mod check;
pub mod perplexity;
mod routes;
pub mod run;
mod sampling;
pub mod source;
