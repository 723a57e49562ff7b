"""What transformers, compressed-tensors and stock vLLM read rightly under their own labels.

transformers has two ways to load FP8, on a GPU and dequantized, and a layer must pass both.
"""

from collections.abc import Collection

from blockfp8.checkpoint.model import Checkpoint, ModelConfig
from blockfp8.checkpoint.roles import fused_with
from blockfp8.checkpoint.scheme import Scheme
from blockfp8.checkpoint.servable import is_rearranged
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.fp8 import GROUP, Block

# transformers joins these models' experts from a tensor for each, and applies the scales as it
# does. In other models it finds no such tensors, and it ignores the scales of a stack.
READ_EXPERT_BY_EXPERT = {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm4v_moe"),
    *("glm_moe_dsa", "olmoe", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"),
}
# It leaves these models' experts random if each has tensors of its own, as `convert` may give them.
READ_ONLY_AS_STACKS = {"granitemoe", "granitemoeshared", "granitemoehybrid", "qwen3_vl_moe"}
# Their layers are of classes that transformers does not replace with its FP8 ones.
_NOT_LINEAR = {"gpt2", "falcon"}


def misread_weights(
    source: Checkpoint, chosen: Collection[Weight], scheme: Scheme, scale_name: str
) -> dict[str, str]:
    """Of the weights that would be FP8 in `scheme`, those that others cannot take, and why."""
    quantized = [weight._replace(scale=f".{scale_name}") for weight in chosen]
    block, dialect = scheme.blocks[0], scheme.dialect
    causes = {w.name: c for w in quantized if (c := _cause(w, block, dialect, source))}
    readable = {weight.name for weight in chosen} - causes.keys()
    mixed = {weight.layer for weight in source.weights.values() if weight.name not in readable}
    for weight in quantized:
        if weight.layer in mixed:
            causes.setdefault(weight.name, "are fused in vLLM with a layer that is not FP8")
    return causes


def needs_a_stack(weight: Weight, config: ModelConfig) -> bool:
    return weight.is_expert and not weight.is_stack and config.model_type in READ_ONLY_AS_STACKS


def _cause(weight: Weight, block: Block, dialect: str, source: Checkpoint) -> str | None:
    config = source.config
    if config.model_type in _NOT_LINEAR:
        return "are not plain linear layers in transformers"
    if weight.is_embedding:
        return "are embeddings, which other libraries read only unquantized"
    if is_rearranged(weight, block, config):
        return "are reordered by vLLM without their scales"
    if needs_a_stack(weight, config):
        return "are single experts, which transformers reads only as stacks"
    if weight.is_stack:
        is_known = {config.model_type, str(config.text.get("model_type"))} & READ_EXPERT_BY_EXPERT
        if weight.encoding or not is_known:
            return "are stacks of experts, whose scales transformers ignores"
    if not _is_on_the_grid(weight, block, dialect):
        return f"are off the grid of {max(block)}, which other libraries need"
    return None


def _is_on_the_grid(weight: Weight, block: Block, dialect: str) -> bool:
    rows, columns = weight.matrix_shape
    parts = 2 if weight.projection == "gate_up_proj" else 1
    # vLLM and compressed-tensors take a partial block at the very end of a layer's outputs.
    ends_the_layer = fused_with(weight.projection)[-1] == weight.projection and parts == 1
    may_be_partial = dialect == "compressed-tensors" and ends_the_layer and not weight.is_expert
    rows_fit = block[0] != GROUP or may_be_partial or rows % (parts * GROUP) == 0
    return rows_fit and (block[1] == -1 or columns % block[1] == 0)
