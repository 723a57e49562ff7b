"""vLLM's CPU runner, which replays a decode step of a few requests as a graph."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.config import CompilationMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from blockfp8.host.graph import Graph, record
from blockfp8.host.mla import HostMLAMetadata

# vLLM prints only the loggers under its own name.
logger = init_logger(f"vllm.{__name__}")

MAX_GRAPH_REQUESTS = 16  # with more, Python's share of a step is small
_READ_IN_EACH_STEP = "compute_logits", "requires_raw_input_tokens"


class HostModelRunner(StandaloneCPUModelRunner):
    model: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if _may_replay(self.vllm_config):
            self.model = _GraphedModel(self.model)

    def get_model(self) -> Any:
        """Whoever asks for the model may change it, so its graphs are recorded anew."""
        if not isinstance(self.model, _GraphedModel):
            return self.model
        self.model.recordings.clear()
        return self.model.module

    def stop_replaying(self) -> None:
        if hasattr(self, "model"):
            self.model = self.get_model()


def _may_replay(config: VllmConfig) -> bool:
    """Adapters, other ranks and fast prefill each decide in Python what a step does."""
    return bool(
        config.compilation_config.mode == CompilationMode.NONE
        and not config.model_config.enforce_eager
        and config.model_config.runner_type == "generate"
        and config.parallel_config.world_size_across_dp == 1
        and not (config.lora_config or config.cache_config.kv_sharing_fast_prefill)
    )


class _Recording(NamedTuple):
    graph: Graph
    inputs: list[Tensor]  # the runner's own buffers, which it fills for each step


class _GraphedModel:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.recordings: dict[int, _Recording | None] = {}  # by the number of requests

    def __getattr__(self, name: str) -> Any:
        if name not in _READ_IN_EACH_STEP:  # as by a worker extension that brings weights
            self.recordings.clear()
        return getattr(self.module, name)

    def __call__(self, **arguments: Any) -> Any:
        requests = arguments["positions"].shape[-1]
        if requests > MAX_GRAPH_REQUESTS or not (inputs := _decode_inputs(arguments, requests)):
            return self.module(**arguments)
        if requests not in self.recordings:  # a first call may set up what later ones only read
            self.recordings[requests] = None
            return self.module(**arguments)
        if not (recording := self.recordings[requests]):
            result, graph = record(lambda: self.module(**arguments))
            if graph.obstacle:
                logger.info_once("Decode steps run eagerly, since they call %s.", graph.obstacle)
            self.recordings[requests] = _Recording(graph, inputs)
            return result
        replay, recorded = recording.graph.replay, recording.inputs
        if replay and len(inputs) == len(recorded) and all(map(Tensor.is_set_to, inputs, recorded)):
            return replay()
        return self.module(**arguments)


def _decode_inputs(arguments: dict[str, Any], tokens: int) -> list[Tensor]:
    """All that changes between steps. There are none unless each request decodes a token."""
    inputs = [each for each in arguments.values() if each is not None]
    by_layer = get_forward_context().attn_metadata
    if not (by_layer and all(isinstance(each, Tensor) for each in inputs)):
        return []
    for metadata in {id(each): each for each in by_layer.values()}.values():
        batch = metadata.decode if isinstance(metadata, HostMLAMetadata) else metadata
        if type(batch) is not CommonAttentionMetadata or batch.num_reqs != tokens:
            return []
        # The model's Python may treat an image's token apart.
        if batch.is_prefilling is None or batch.is_prefilling.any():
            return []
        inputs += (
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
        )
    return inputs
