//! A small engine that runs language models on flashweld's kernels.
