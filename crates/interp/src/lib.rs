//! The reference evaluator: the tests' oracle, and constant folding.
