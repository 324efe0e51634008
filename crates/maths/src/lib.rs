//! Elementwise ops and maths functions, written once in the kernel IR.
