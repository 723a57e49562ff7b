"""Checkpoint tensors, vLLM's experts layer, and what a rank holds once it has loaded them."""

import torch

import blockfp8

PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


def checkpoint_weight(*shape):
    """Any finite codes, under scales that differ several times over."""
    codes = (
        torch.randint(0x7F, shape, dtype=torch.uint8)
        | torch.randint(2, shape, dtype=torch.uint8) << 7
    )
    grid = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    scales = 8 ** torch.rand(grid) / 400 / shape[-1] ** 0.5
    return blockfp8.FP8Tensor(codes.view(torch.float8_e4m3fn), scales)


def bits(weight):
    """Each element's code and the bits of its scale, in one integer."""
    return _combine(weight.values.view(torch.uint8), weight.scales)


def packed_bits(codes, scales):
    """The same for a weight that the cpu backend has packed, padding and all."""
    *stack, rows, columns = codes.shape
    panels = codes.data.view(*stack, 2, rows // 64, columns // 2, 32, 2)
    return _combine(panels.transpose(-5, -4).transpose(-3, -2).reshape(codes.shape), scales.data)


def _combine(codes, scales):
    rows, columns = (torch.arange(size) // 128 for size in codes.shape[-2:])
    return (scales.view(torch.int32).long() << 8)[..., rows, :][..., columns] | codes


def served_weight(layer):
    """Read out through the kernels: 448 quantizes to itself, with a scale of one."""
    layer.quant_method.process_weights_after_loading(layer)
    x = 448 * torch.eye(getattr(layer, "input_size_per_partition", layer.input_size))
    return layer.quant_method.apply(layer, x).T / 448


def assert_serves(layer, *parts):
    torch.testing.assert_close(served_weight(layer), torch.cat(parts), rtol=3e-7, atol=0)


def build_experts(config, experts, hidden, width, layer_number=0, top_k=2, **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    prefix = f"model.layers.{layer_number}.mlp.experts"
    runner = FusedMoEFactory(
        experts, top_k, hidden, width, quant_config=config, prefix=prefix, **options
    )
    return runner.routed_experts


def per_expert(stacks):
    """The tensors of an FP8 checkpoint, named from the experts down."""
    return {
        f"{expert}.{projection}.{name}": tensor
        for projection, stack in zip(PROJECTIONS, stacks, strict=True)
        for name, tensors in [("weight", stack.values), ("weight_scale_inv", stack.scales)]
        for expert, tensor in enumerate(tensors)
    }


def load_experts(layer, tensors):
    list(layer.load_weights(tensors.items()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def run_experts(layer, x, ids, weights):
    return layer.forward_modular(x, weights, ids.int())
