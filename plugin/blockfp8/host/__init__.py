"""A vLLM platform that lets PyPI's CUDA wheel run with no GPU.

vLLM imports this module in every process, on every machine, so it imports nothing itself.
"""

from collections.abc import Callable


def detect() -> str | None:
    """The `vllm.platform_plugins` entry point: names the host platform if no other is found."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    # vLLM prefers any plugin to its own platforms and refuses two plugins, so this one must yield.
    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    others = [*builtin_platform_plugins.values(), *plugins.values()]
    if any(_finds_platform(other) for other in others if other is not detect):
        return None
    # On another vLLM this may fail. vLLM then reports it and goes on, which it would not do later.
    import blockfp8.host.platform  # noqa: F401

    return "blockfp8.host.platform.HostPlatform"


def _finds_platform(probe: Callable[[], str | None]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM runs the same probe, reports the failure and goes on
        return False
