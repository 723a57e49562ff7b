"""The vLLM quantization method."""

import logging
from functools import cache

from blockfp8._compatibility import vllm_mismatch

NAME = "blockfp8"
LAYOUT_TENSOR = "blockfp8_layout"  # which each of our layers adds to a saved state
MISTRAL_ARCHITECTURE = "BlockFp8MistralForCausalLM"


def register() -> None:
    """The `vllm.general_plugins` entry point. It runs in each of vLLM's processes."""
    if vllm_mismatch():
        _register_refusal()
        return

    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.model_executor.models import ModelRegistry

    from blockfp8.serving.config import BlockFp8Config

    register_quantization_config(NAME)(BlockFp8Config)
    ModelRegistry.register_model(MISTRAL_ARCHITECTURE, f"{__name__}.mistral:{MISTRAL_ARCHITECTURE}")
    _watch_for_unread_options()

    # Our lines go where vLLM's do, in its format, however and whenever its logging is set up.
    logging.getLogger("blockfp8").parent = logging.getLogger("vllm")


@cache
def _watch_for_unread_options() -> None:
    """Without the flag, vLLM shows us no config. So we look whenever torch adds a submodule."""
    from torch.nn.modules.module import register_module_module_registration_hook

    from blockfp8.serving.options import refuse_unread_options

    register_module_module_registration_hook(refuse_unread_options)


def _register_refusal() -> None:
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from blockfp8.serving.unsupported import UnsupportedConfig

        register_quantization_config(NAME)(UnsupportedConfig)
    except Exception:  # whatever has changed there, vLLM must still work without our flag
        logging.getLogger("vllm").warning("%s It is turned off.", vllm_mismatch())
