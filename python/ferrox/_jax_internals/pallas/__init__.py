"""Pallas kernels. Importing this package imports nothing of Pallas, and `lowering` is imported at first use."""

CUSTOM_CALLS = GRID, ACCESS, EXP2 = "ferrox.grid", "ferrox.access", "ferrox.exp2"

FEATURE = "Pallas"
