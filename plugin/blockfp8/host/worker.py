"""The host platform's worker: how many threads it takes, and how much memory."""

import multiprocessing
import os
import threading
from datetime import timedelta
from typing import Any

import torch
from tqdm import tqdm  # type: ignore[import-untyped]
from vllm import distributed, envs
from vllm.config import CompilationMode, VllmConfig
from vllm.logger import init_logger
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.utils.mem_constants import GiB_bytes
from vllm.utils.torch_utils import available_cpu_count, set_random_seed
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

# isort: split
# This comes first, since it adapts torch to the CPU for the one below.
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
import blockfp8.host.experts  # noqa: F401 (registers itself with vLLM)
from blockfp8._compatibility import vllm_mismatch
from blockfp8._native import load_library
from blockfp8.host import invariance, linear
from blockfp8.host.runner import HostModelRunner

# vLLM prints only the loggers under its own name.
logger = init_logger(f"vllm.{__name__}")

DEFAULT_KV_CACHE_BYTES = 4 * GiB_bytes


class HostWorker(CPUWorker):
    _invariant_kernels: torch.library.Library | None = None

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        # vLLM gives each data-parallel rank a NUMA node of its own. Ours share all that there are.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        # CPUWorker's version asks for libraries that only vLLM's CPU build uses, and disables
        # torch.set_num_threads for the whole process.
        logger.warning_once(
            "vLLM found no GPU, so blockfp8's host platform runs the model on the CPU. "
            "If this machine has a GPU, check that `nvidia-smi` lists it."
        )
        if mismatch := vllm_mismatch():
            logger.warning_once("%s The host platform is untested on it.", mismatch)
        if problem := load_library("host"):
            raise RuntimeError(f"blockfp8's host platform cannot start: {problem}")
        linear.register_fake()
        if multiprocessing.parent_process():
            # tqdm's own lock is a named semaphore. After Ctrl-C, vLLM's SIGTERM ends this process
            # while it is cleaning up, and the semaphore would be left behind.
            tqdm.set_lock(threading.RLock())
        self.device = torch.device("cpu")
        if "OMP_NUM_THREADS" not in os.environ:
            cores = min(torch.get_num_threads(), available_cpu_count())
            torch.set_num_threads(max(1, cores // self._local_ranks))
        if envs.VLLM_BATCH_INVARIANT:
            invariance.check_settings(self.vllm_config)
            self._invariant_kernels = invariance.replace_kernels()
        self._join_ranks()
        set_random_seed(self.model_config.seed)
        self.model_runner = HostModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # vLLM drops to one thread after loading, which suits a worker that only feeds a GPU.
        threads = torch.get_num_threads()
        super().load_model(load_dummy_weights=load_dummy_weights)
        torch.set_num_threads(threads)
        linear.adopt_layers(self.get_model())
        logger.info("The host platform serves on %d threads.", threads)

    # After an update, vLLM gives each unquantized layer its own product again.

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        linear.adopt_layers(self.get_model())

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        linear.adopt_layers(self.get_model())

    def shutdown(self) -> None:
        self._invariant_kernels = None  # for an engine in the caller's own process
        if runner := getattr(self, "model_runner", None):
            runner.stop_replaying()  # vLLM looks the model's loader up by the model itself
        super().shutdown()

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization is not None:
            return super().determine_available_memory()
        if self.compilation_config.mode != CompilationMode.NONE:
            self.model_runner.warming_up_model()

        ranks = self._local_ranks
        free = get_memory_node_info().available_memory // ranks
        moderate = min(DEFAULT_KV_CACHE_BYTES // ranks, free // 4)
        # If the longest request does not fit, vLLM's error says which length would.
        size = min(max(moderate, self._longest_request_bytes()), free * 9 // 10)
        logger.info("KV cache: %.2f GiB; --kv-cache-memory-bytes sets it.", size / GiB_bytes)
        return size

    @property
    def _local_ranks(self) -> int:
        parallel = self.parallel_config
        return int(parallel.local_world_size * max(1, parallel.data_parallel_size_local))

    def _join_ranks(self) -> None:
        """vLLM's function for this would also install its batch-invariant kernels, for GPUs."""
        parallel = self.parallel_config
        seconds = parallel.distributed_timeout_seconds
        distributed.init_distributed_environment(
            *(parallel.world_size, self.rank, self.distributed_init_method, self.local_rank),
            backend="gloo",
            timeout=None if seconds is None else timedelta(seconds=seconds),
        )
        distributed.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.decode_context_parallel_size,
        )

    def _longest_request_bytes(self) -> int:
        config = self.vllm_config
        groups = get_global_kv_cache_groups(config, [self.get_kv_cache_layer_configs()])
        blocks = sum(group.max_allocated_blocks_per_request(config) for group in groups)
        block_bytes = max(
            (sum(spec.page_size_bytes for spec in g.kv_cache_specs.values()) for g in groups),
            default=0,
        )
        return (blocks + 1) * block_bytes  # vLLM keeps one block back as its null block
