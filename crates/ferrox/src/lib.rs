//! A GPU compiler and runtime for StableHLO.
