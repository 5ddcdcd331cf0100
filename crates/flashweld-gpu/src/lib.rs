//! The GPU kernels of flashweld, and their CUDA and wgpu runtimes.
