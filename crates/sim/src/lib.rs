//! The test executor: the GPU's thunk programs, checked and run on the host.
