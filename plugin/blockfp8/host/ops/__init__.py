"""The ops that vLLM's CPU code expects of its compiled extension, `torch.ops._C`.

Each is a plain function with the name and the arguments that vLLM uses.
"""

from collections.abc import Callable
from functools import cache

import torch

from blockfp8.host.ops import batch, layers, sampling

# Each op, and the arguments that it writes to.
OPS: dict[Callable[..., torch.Tensor | None], list[str]] = {
    batch.gather_block_table_cpu: ["output"],
    batch.compute_slot_mapping_cpu: ["slot_mapping"],
    batch.prepare_prefill_inputs_cpu: ["input_ids", "next_prefill_tokens"],
    batch.prepare_pos_seq_lens_cpu: ["positions", "seq_lens"],
    batch.combine_sampled_and_draft_tokens_cpu: ["input_ids"],
    batch.get_prompt_logprobs_token_ids_cpu: [],
    batch.post_update_cpu: [
        "num_computed_tokens",
        "last_sampled_tokens",
        "output_bin_counts",
        "all_token_ids",
        "total_len",
    ],
    sampling.gumbel_sample_cpu: [],
    sampling.apply_logit_bias_cpu: ["logits"],
    sampling.cpu_topk_sampling: ["logits"],
    sampling.cpu_topp_sampling: ["logits"],
    sampling.cpu_topk_topp_exact: ["logits"],
    layers.rotary_embedding: ["query", "key"],
    layers.gelu_new: ["output"],
    layers.gelu_quick: ["output"],
    layers.convert_weight_packed: [],
    layers.weight_packed_linear: ["output"],
}
# vLLM also knows these under a second name. The two GELUs are one polynomial, factored differently.
SYNONYMS = {"cpu_topk_topp_exact": "cpu_topk_topp_sampling", "gelu_new": "gelu_fast"}


@cache  # also keeps the library alive, and with it the ops
def register_ops() -> torch.library.Library:
    library = torch.library.Library("_C", "FRAGMENT")
    for op, outputs in OPS.items():
        for name in {op.__name__, SYNONYMS.get(op.__name__, op.__name__)}:
            library.define(torch.library.infer_schema(op, op_name=name, mutates_args=outputs))
            library.impl(name, op, "CPU")

    # vLLM's build ties the worker's memory to a NUMA node here. Ours may use every node's cores.
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library
