//! The GPU executor: contexts, memory, graphs and libraries.
