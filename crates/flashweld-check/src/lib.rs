//! The f64 references of flashweld's ops, and the one table of cases that checks any device against them.
//!
//! ```no_run
//! let device = flashweld::Device::cpu(None)?;
//! let summary = flashweld_check::run(&device, &flashweld_check::cases(), |case, outcome| {
//!     println!("{}: {outcome:?}", case.name());
//! });
//! assert!(summary.failed.is_empty());
//! # Ok::<(), flashweld::Error>(())
//! ```
//!
//! The benchmarks use [`data`], [`mod@reference`] and [`Rig`] to check the results that they time.

mod approx;
mod case;
mod cases;
pub mod data;
pub mod reference;
mod rig;

pub use approx::{Approx, Element, Float};
pub use case::{Case, Failure, Outcome, Summary, run};
pub use cases::{cases, random_attention_cases, random_cases, random_training_cases};
pub use rig::{Guarded, Rig};
