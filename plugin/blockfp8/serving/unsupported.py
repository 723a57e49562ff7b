"""What the flag stands for on another vLLM. It uses as little of that vLLM as it can."""

from typing import NoReturn

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from blockfp8._compatibility import VLLM_SERIES, vllm_mismatch
from blockfp8.serving import NAME


def _refuse(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        f"{vllm_mismatch()} Install vllm=={VLLM_SERIES}.*, or a blockfp8 for this vLLM, or leave "
        f"out --quantization {NAME}."
    )


class UnsupportedConfig(QuantizationConfig):
    __new__ = from_config = get_config_filenames = staticmethod(_refuse)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: object, user_quant: str | None, *_: object, **__: object
    ) -> None:
        """vLLM asks every method this about every quantized checkpoint."""
        if user_quant == NAME:
            _refuse()
