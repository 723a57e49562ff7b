"""The vLLM that this release is written for. pyproject.toml asks for the same."""

VLLM_SERIES = "0.36"


def vllm_mismatch() -> str | None:
    from vllm.version import __version__ as found

    if found.startswith(f"{VLLM_SERIES}."):
        return None
    return f"blockfp8 is written for vLLM {VLLM_SERIES}, and this is vLLM {found}."
