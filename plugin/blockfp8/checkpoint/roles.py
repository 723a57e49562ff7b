"""What a module is for, as far as its name tells."""

import re
from collections.abc import Iterable, Mapping, Sequence

TIED_HEAD = "lm_head"  # a module even where it shares the embeddings' tensor
_ROUTER = re.compile(r"\.(gate|gate\.wg|router(\.\w+)?|shared_expert_gate)$")
_EMBEDDING = re.compile(r"(^|\.)(embed(_in|_tokens\w*)?|(tok_|word_)?embeddings?|wte|wpe)$")
_EMBEDDING_OR_HEAD = re.compile(
    r"(^|\.)(\w*embed(?!\w*proj)\w*|wte|wpe|lm_head|shared_head\.head|relative_attention_bias)$|^output$"
)
# A word in the name of an encoder of images or sound, or of its bridge to the language model.
_IMAGE_OR_SOUND = re.compile(
    r"(^|[._])(visual|vision|vit|vpm|audio|whisper|apm|tower"
    r"|projector|connector|resampler|modality|mlp1)([._]|$)"
)
_IN_A_LAYER = re.compile(r"(^|\.)\d+\.")
# Matrices that are no linear layer, or that vLLM's models read without the quantization method.
_READ_DIRECTLY = re.compile(
    r"(norm\w*|_emb|\.(eh_proj|wo_a|weights_proj|in_proj_(a|b|ba)|conv1d|(mixer|mamba)\.(x|dt)_proj))$"
)
_BY_COLUMN = {
    *("o_proj", "out_proj", "wo", "dense"),
    *("down_proj", "w2", "fc2", "dense_4h_to_h", "output_linear"),
}
_FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("wq", "wk", "wv"),
    ("wq_a", "wkv_a_with_mqa"),
    ("w1", "w3"),
]


def is_cut_by_column(projection: str) -> bool:
    """Whether tensor parallelism divides its inputs, as in a row-parallel layer."""
    return projection in _BY_COLUMN


def fused_with(projection: str) -> tuple[str, ...]:
    """The projections that vLLM joins into one layer with this one, in their order."""
    return next((names for names in _FUSED if projection in names), (projection,))


def with_fused_layers(modules: Iterable[str], fused: Mapping[str, Sequence[str]]) -> set[str]:
    """All that a user's list may name. `fused` is a vLLM model's `packed_modules_mapping`."""
    known = {TIED_HEAD}
    for module in modules:
        parent, dot, leaf = module.rpartition(".")
        known |= {module, *(parent + dot + whole for whole, of in fused.items() if leaf in of)}
    return known


def is_router(module: str) -> bool:
    return bool(_ROUTER.search(module))


def is_embedding(module: str) -> bool:
    """A table that is certainly looked up. Other names with `embed` in them may be of products."""
    return bool(_EMBEDDING.search(module))


def is_embedding_or_head(module: str) -> bool:
    return bool(_EMBEDDING_OR_HEAD.search(module))


def tower_of(module: str) -> str | None:
    """The name of the vision or audio tower that it lies in, if any."""
    return next(filter(_IMAGE_OR_SOUND.search, module.split(".")), None)


def is_linear_layer(module: str) -> bool:
    """Within a numbered layer, which leaves out heads such as a classifier's `score`."""
    is_other = is_embedding_or_head(module) or _READ_DIRECTLY.search(module)
    return bool(_IN_A_LAYER.search(module)) and not is_other


def may_quantize(module: str) -> bool:
    """The one rule of `inspect`, `convert` and serving, for a checkpoint's name or for vLLM's.

    Routers decide by small differences, and published checkpoints spare the towers.
    """
    return is_linear_layer(module) and not (is_router(module) or tower_of(module))
