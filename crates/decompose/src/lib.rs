//! Rewrites of high-level ops into the core ops that kernels are made of.
