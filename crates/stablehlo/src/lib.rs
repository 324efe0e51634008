//! Readers for VHLO bytecode and StableHLO text.
