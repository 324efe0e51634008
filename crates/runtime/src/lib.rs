//! Executors, streams and the stages of thunks.
