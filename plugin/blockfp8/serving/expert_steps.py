"""What a layer of experts does between our two GEMMs, and after them, beyond a plain activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from blockfp8.backends.base import Input
from blockfp8.serving.expert_activations import activate
from blockfp8.serving.moe_loader import DOWN, UP, unquantized_name


class ExpertSteps:
    """For one call. Each tensor of products has a row for each route, and a skipped route's row
    may hold anything."""

    def __init__(self, experts: Any, layer: Any, x: Input, local_ids: Tensor) -> None:
        """`experts` is the modular kernel, and `local_ids` is [tokens, top_k]."""
        self._experts, self._layer, self._x = experts, layer, x
        self._ids, self._top_k = local_ids.flatten(), local_ids.shape[1]
        self._unquantized: Sequence[tuple[int, str]] = experts.quant_config.unquantized
        self.gated: Tensor | None = None

    def activate(self, products: Tensor) -> Tensor:
        self.after_gate_up(products)
        moe = self._experts.moe_config
        self.gated = activate(moe.activation, self._experts.activation_config, products)
        return self.gated

    def after_gate_up(self, products: Tensor) -> None:
        for expert, projection in self._unquantized:
            if projection != DOWN:
                assert isinstance(self._x, Tensor)
                y = linear(self._x, getattr(self._layer, unquantized_name(expert, projection)))
                columns = products.narrow(1, y.shape[1] if projection == UP else 0, y.shape[1])
                self._replace_rows(columns, y.repeat_interleave(self._top_k, dim=0), expert)
        self._add_bias(products, "w13_bias")

    def after_down(self, products: Tensor) -> None:
        assert self.gated is not None
        for expert, projection in self._unquantized:
            if projection == DOWN:
                y = linear(self.gated, getattr(self._layer, unquantized_name(expert, projection)))
                self._replace_rows(products[:, : y.shape[1]], y, expert)
        self._add_bias(products, "w2_bias")

    def _replace_rows(self, products: Tensor, y: Tensor, expert: int) -> None:
        """An unquantized matrix multiplies every row: to pick its own would make the host wait."""
        products.copy_(torch.where(self._ids[:, None] == expert, y, products))

    def _add_bias(self, products: Tensor, name: str) -> None:
        if (bias := getattr(self._layer, name, None)) is not None:
            products[:, : bias.shape[1]] += bias[self._ids.clamp(0, len(bias) - 1)]


class AdaptedSteps(ExpertSteps):
    """Adds the updates of LoRA adapters, with vLLM's kernels for them."""

    def __init__(
        self, experts: Any, layer: Any, x: Tensor, local_ids: Tensor, ids: Tensor, expert_map: Any
    ) -> None:
        super().__init__(experts, layer, x, local_ids)
        self._routing = {"topk_ids": ids, "expert_map": expert_map}
        self._common = {
            # vLLM would weight the update of `down`, but we weight each route's sum afterwards.
            "topk_weights": torch.ones_like(ids, dtype=torch.float32),
            "w1": layer.w13_weight,
            "w2": layer.w2_weight,
            "num_tokens": len(ids),
            "top_k_num": self._top_k,
        }

    def after_gate_up(self, products: Tensor) -> None:
        super().after_gate_up(products)
        experts, moe = self._experts, self._experts.moe_config
        # An adapter knows nothing of the padding that ends our gate and our up.
        parts, width = moe.w13_num_shards, moe.intermediate_size_per_partition
        update = products.new_zeros((len(products), parts * width))
        self._sorted_routes = experts.apply_w13_lora(
            experts._lora_context, y=update, x=self._x, **self._routing, **self._common
        )
        products.unflatten(1, (parts, -1))[..., :width] += update.unflatten(1, (parts, width))

    def after_down(self, products: Tensor) -> None:
        super().after_down(products)
        assert self.gated is not None
        experts, moe = self._experts, self._experts.moe_config
        routes, expert_ids, count, adapters = self._sorted_routes
        experts.apply_w2_lora(
            experts._lora_context,
            y=products.unflatten(0, (-1, self._top_k))[..., : moe.hidden_dim],
            x=self.gated[:, : moe.intermediate_size_per_partition].contiguous(),
            sorted_token_ids_lora=routes,
            expert_ids_lora=expert_ids,
            num_tokens_post_padded_lora=count,
            token_lora_mapping=adapters,
            **self._common,
        )
