"""Drops the lines of vLLM's log that are untrue on the host platform."""

import logging

_UNTRUE = {
    # By our default, not by the user.
    "vllm.config.vllm": ("Inductor compilation was disabled by user settings",),
    # No state-space layer runs here.
    "vllm.platforms.cpu": ("Reset SSM cache type",),
    # Both are for a worker that only feeds a GPU. Ours needs its threads, and takes them back.
    "vllm.utils.torch_utils": ("Reducing Torch threads", "OMP_NUM_THREADS=%s is set; leaving"),
}


def drop_untrue_lines() -> None:
    for name in _UNTRUE:
        logging.getLogger(name).addFilter(_is_true)


def _is_true(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_UNTRUE[record.name])
