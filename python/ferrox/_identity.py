"""Tells Ferrox's clients from XLA's, whose platform may have the same name."""

from typing import Any

from ferrox._plugin import PLATFORM


def is_ours(client: Any) -> bool:
    return client is not None and PLATFORM in client.platform_version


def stands_in_for(client: Any) -> str:
    """The platform of XLA's whose place one of Ferrox's clients takes."""
    return "cuda" if "cuda" in client.platform_version else "cpu"
