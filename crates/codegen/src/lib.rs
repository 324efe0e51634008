//! Index algebra, schedules and their costs, and the emission of kernels.
