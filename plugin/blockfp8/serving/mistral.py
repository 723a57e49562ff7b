"""vLLM's Mistral model, for checkpoints in Mistral's own format that have block scales."""

from torch import Tensor
from vllm.model_executor.models.mistral import MistralForCausalLM


class BlockFp8MistralForCausalLM(MistralForCausalLM):
    def maybe_remap_mistral(self, name: str, loaded_weight: Tensor) -> tuple[str, Tensor]:
        # vLLM shuffles the rows of each head of wq and wk, and fails as it tries the same on their
        # scales. Those need no shuffling, since a head lies within one block.
        renamed = name.replace(".qscale_weight", ".weight_scale")
        return super().maybe_remap_mistral(renamed, loaded_weight)
