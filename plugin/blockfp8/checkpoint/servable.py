"""What a sound checkpoint can hold that vLLM would still misread with our method."""

from collections.abc import Collection, Iterable, Mapping

from blockfp8.checkpoint.errors import CheckpointError
from blockfp8.checkpoint.model import ModelConfig
from blockfp8.checkpoint.roles import TIED_HEAD, is_embedding_or_head
from blockfp8.checkpoint.weights import Weight
from blockfp8.formats.base import Format
from blockfp8.formats.fp8 import GROUP, TENSOR_BLOCK, Block

NO_METHOD = (
    "is quantized, but blockfp8 takes only linear layers, experts, embeddings and lm_head so"
)
DEQUANTIZE = "`blockfp8 convert --format bf16` makes a checkpoint of it that blockfp8 serves."
# These models store q, k and v head by head, and vLLM sorts the rows as it loads them.
INTERLEAVED = dict.fromkeys(["bloom", "falcon"], ("query_key_value",))
# And these store [inputs, outputs].
TRANSPOSED = dict.fromkeys(["gpt2", "gpt-sw3"], ("c_attn", "c_proj", "c_fc"))
# vLLM permutes the rows within each head of Mistral's queries and keys, for the rotary embedding.
# That is harmless while a head lies in one block.
_SHUFFLED_HEADS = ("wq", "wk")


def is_rearranged(weight: Weight, block: Block, config: ModelConfig) -> bool:
    """Whether stock vLLM may move its elements away from their scales."""
    if weight.projection in (INTERLEAVED | TRANSPOSED).get(config.model_type, ()):
        return block != TENSOR_BLOCK
    return _loses_its_scales(weight, block, config)


def _loses_its_scales(weight: Weight, block: Block, config: ModelConfig) -> bool:
    """With our method too."""
    if block == TENSOR_BLOCK:  # its one scale fits wherever an element goes
        return False
    if weight.projection in TRANSPOSED.get(config.model_type, ()):
        return block[0] != block[1]
    if weight.projection in _SHUFFLED_HEADS and ".attention." in weight.name:
        if block[0] == 1:  # vLLM permutes only per-channel scales, and only under this name
            return not (block[1] == -1 and str(weight.scale).endswith(".qscale_weight"))
        return block[0] > 0 and block[0] % (config.count("head_dim") or GROUP) > 0
    if config.model_type.startswith("llama4") and weight.projection in ("q_proj", "k_proj"):
        # vLLM permutes a `weight_scale` as if it had a row for each of the weight's, and no other.
        return str(weight.scale).endswith(".weight_scale") != (block[0] == 1) and block[0] != -1
    return False


def joint_format(parts: Mapping[str, Format | None]) -> Format | None:
    """The format of weights that vLLM joins into one layer. None stands for an unquantized one."""
    found = set(parts.values())
    format = min(filter(None, found), key=lambda format: format.has_scale_tensor, default=None)
    # Rows that hold their own scales have another length than unquantized rows.
    if format and found - ({format, None} if format.has_scale_tensor else {format}):
        raise CheckpointError(
            f"vLLM joins {' and '.join(parts)}, so all of them must be {format.name} or none. "
            "`blockfp8 convert --keep-fp8` can name them."
        )
    return format


def check_experts(quantized: Iterable[Weight]) -> None:
    for weight in quantized:
        if weight.is_stack and weight.has_bias:
            raise stacked_biases(weight.module)


def stacked_biases(module: str) -> CheckpointError:
    return CheckpointError(
        f"{module} are stacks with a bias, as gpt-oss has them, which vLLM copies past any "
        'quantization method. To quantize only the other layers of a BF16 model, name "experts" in '
        "`ignore` or --ignore."
    )


def check_servable(weights: Collection[Weight], config: ModelConfig) -> None:
    check_experts(weight for weight in weights if weight.encoding)
    _check_mixed_experts(weights)
    first_of_kernel: dict[str, Weight] = {}
    for weight in weights:
        sibling = first_of_kernel.setdefault(weight.kernel, weight)
        joint_format({sibling.name: sibling.format, weight.name: weight.format})
        if weight.encoding and (flaw := _flaw(weight, weight.encoding.block, config)):
            raise CheckpointError(f"{flaw}. {DEQUANTIZE}")


def _check_mixed_experts(weights: Collection[Weight]) -> None:
    """A few matrices of single experts may be unquantized, beside FP8 ones in the same kernel."""
    experts = [weight for weight in weights if weight.is_expert]
    quantized = {weight.module: weight for weight in experts if weight.encoding}
    kernels = {weight.kernel for weight in experts if weight.encoding}
    for weight in experts:
        is_single = not weight.is_stack and weight.projection not in ("gate_up_proj", "w13")
        other = quantized.get(weight.module)
        if other and not weight.encoding and not (is_single and weight.kernel in kernels):
            raise CheckpointError(
                f"{weight.name} is unquantized, but {other.name} is not. Of a layer's experts, "
                "only single matrices may be, and not all of the gates and ups or of the downs."
            )


def _flaw(weight: Weight, block: Block, config: ModelConfig) -> str | None:
    name, rows = weight.name, weight.matrix_shape[0]
    is_taken = weight.projection == TIED_HEAD or (weight.is_embedding and weight.scale)
    if is_embedding_or_head(weight.module) and not is_taken:
        return f"{name} {NO_METHOD}"
    if weight.shares_scale and config.model_type != "llama4":
        return f"{weight.scale} is one scale for all experts, which vLLM does not pass on to us"
    # vLLM gives half of the scales to the gate and half to up, wherever the blocks lie.
    is_joined = weight.is_expert and weight.projection == "gate_up_proj"
    if is_joined and block[0] > 1 and rows % (2 * block[0]):
        return f"{name} joins gate and up at row {rows // 2}, inside a {block[0]}-block"
    if _loses_its_scales(weight, block, config):
        return f"vLLM rearranges {name} as it loads, but not its scales"
    return None
