//! The commands that run a model.

mod answer;
pub mod bench;
mod chat;
pub mod check;
pub mod perplexity;
pub mod quantize;
mod routes;
pub mod run;
mod sampling;
pub mod source;
pub mod stress;
pub mod tokenize;
mod verdicts;
