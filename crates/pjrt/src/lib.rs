//! The PJRT plugin.
