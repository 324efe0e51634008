//! The CPU executor: native code from the kernel IR, and threads.
