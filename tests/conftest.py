"""The suite runs on the device that FERROX_DEVICE names; `make test` runs it on each."""

import os

os.environ["JAX_PLATFORMS"] = "ferrox"
os.environ["FERROX_CACHE"] = "0"
