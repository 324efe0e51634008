"""JAX's calls of cuDNN, written as ordinary ops, which the compiler fuses into kernels of its own."""
