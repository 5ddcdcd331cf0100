//! The f64 references and the table of cases that check flashweld's kernels on any device.
