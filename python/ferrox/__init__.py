"""Ferrox, a GPU compiler and runtime for JAX.

Set `JAX_PLATFORMS=ferrox` to use it; there is nothing to import. `FERROX_DEVICE=auto|cuda|cpu|sim` picks the device.
"""
