import pytest

from blockfp8.checkpoint.roles import is_embedding_or_head, is_linear_layer, may_quantize


@pytest.mark.parametrize(
    "module",
    [
        "model.layers.0.mlp.gate_up_proj",
        "model.layers.0.mlp.gate_proj",
        "model.layers.0.mlp.experts",
        "language_model.model.layers.0.self_attn.qkv_proj",
        "model.layers.0.mlp.activity_proj",
        "backbone.layers.0.mixer.qkv_proj",
        "backbone.layers.0.mixer.in_proj",
    ],
)
def test_the_language_models_layers_are_quantized_at_load(module):
    assert may_quantize(module)


@pytest.mark.parametrize(
    "module",
    [
        "score",
        "classifier.dense",
        "backbone.layers.0.mixer.dt_proj",
        "backbone.layers.0.mixer.conv1d",
        "model.layers.0.mlp.gate",
        "model.layers.0.feed_forward.router",
        "model.layers.0.mlp.shared_expert_gate",
        "visual.blocks.0.attn.qkv",
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1",
        "multi_modal_projector.linear_1",
        "multi_modal_projector",
        "mlp1.0",
        "vpm.encoder.layers.0.mlp.fc1",
        "resampler.kv_proj",
        "embed_vision.embedding_projection",
        "audio_encoder.layers.0.fc1",
        "whisper_encoder.layers.0.mlp.fc1",
    ],
)
def test_heads_routers_and_towers_are_not(module):
    assert not may_quantize(module)


def test_which_matrices_are_linear_layers():
    layers = ["layers.0.attention.wq", "model.layers.0.linear_attn.in_proj_qkv", "h.1.mlp.fc1"]
    others = ["model.embed_tokens", "output", "model.layers.61.eh_proj", "model.layers.0.q_norm"]
    assert all(map(is_linear_layer, layers)) and not any(map(is_linear_layer, others))
    assert is_embedding_or_head("model.layers.61.embed_tokens")
    assert not is_embedding_or_head("embed_vision.embedding_projection")
