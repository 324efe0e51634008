"""The entry point that JAX calls at start-up, in every process, whether or not Ferrox is wanted."""

import jax

PLATFORM = "ferrox"


def initialize() -> None:
    """Registers the platform, if `jax_platforms` names it. Otherwise nothing is loaded and nothing changes."""
    platforms = (jax.config.values["jax_platforms"] or "").split(",")
    if PLATFORM not in platforms:
        return

    from ferrox import _jax_internals, _libraries, _process

    if "cpu" not in platforms:
        # JAX hands a callback its arguments as arrays on its own CPU back end.
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))  # type: ignore[no-untyped-call]
    _process.protect(_libraries.plugin())
    options: dict[str, str | int] = {
        "library_directories": _libraries.nvidia_search_path(),
        # `jax.distributed.initialize` sets it from `local_device_ids`.
        "visible_cards": jax.config.values.get("jax_cuda_visible_devices", "all"),
    }
    if (cpu_devices := jax.config.values["jax_num_cpu_devices"]) > 0:
        options["cpu_devices"] = cpu_devices
    _jax_internals.register(_libraries.plugin(), options)
