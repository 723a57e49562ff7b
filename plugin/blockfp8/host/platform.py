"""vLLM's CPU platform, without its compiled extension and without triton-cpu."""

import os
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from blockfp8.host.logs import drop_untrue_lines
from blockfp8.host.ops import register_ops

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM prints only the loggers under its own name.
logger = init_logger(f"vllm.{__name__}")

HOST_ATTN = AttentionBackendEnum.register(
    "HOST_ATTN", "blockfp8.host.attention.HostAttentionBackend"
)
HOST_MLA = AttentionBackendEnum.register("HOST_MLA", "blockfp8.host.mla.HostMLABackend")

# What vLLM chooses for the checkpoints that blockfp8 reads, when no method is named.
FP8_METHODS = "fp8", "compressed-tensors", "modelopt"
SHUTDOWN_SECONDS = 30


class _AnyCpuPlatform(CpuPlatform):
    """Applies vLLM's CPU settings without its demand for triton-cpu on x86."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER


class HostPlatform(CpuPlatform):
    # With Inductor, the first request for logprobs or min_p would wait for a C++ compiler.
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        drop_untrue_lines()
        # vLLM reads an empty list as "a GPU comes later", and would sample with Triton kernels.
        if os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip() == "":
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    @classmethod
    def import_kernels(cls) -> None:
        register_ops()

    @classmethod
    def import_ir_kernels(cls) -> None:
        super().import_ir_kernels()
        import blockfp8.host.norm  # noqa: F401 (registers itself with vLLM)

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm.config import CompilationMode
        from vllm.config.kernel import IrOpPriorityConfig

        # A compiler does better with the definition, which it can fuse.
        is_eager = vllm_config.compilation_config.mode == CompilationMode.NONE
        norms = [*["blockfp8_host"] * is_eager, "native"]
        return IrOpPriorityConfig.with_default(["native"], rms_norm=norms, fused_add_rms_norm=norms)

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "blockfp8.host.communicator.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "blockfp8.host.lora.HostPunicaWrapper"

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        if quant in FP8_METHODS:
            raise ValueError(
                f"vLLM found no GPU, and its own {quant} kernels need one. For an FP8 checkpoint, "
                "add --quantization blockfp8."
            )
        super().verify_quantization(quant)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
        from vllm.config.utils import is_runtime_default

        compilation = vllm_config.compilation_config
        if is_runtime_default(compilation.cudagraph_mode):
            compilation.cudagraph_mode = CUDAGraphMode.NONE

        # Compiling takes minutes on a few cores, so it waits to be asked for.
        default_level = vllm_config.optimization_level == VllmConfig.optimization_level
        if is_runtime_default(compilation.mode) and default_level:
            compilation.mode = CompilationMode.NONE
            # The warm-up runs several full batches, for the sake of kernels that compile on use.
            vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # Importing this asks for the platform, which is not there until this module has loaded.
        from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "blockfp8.host.worker.HostWorker"

        cache = vllm_config.cache_config
        checkpoints_wish = resolve_kv_cache_dtype_string("auto", vllm_config.model_config)
        if checkpoints_wish != "auto" and cache.cache_dtype == checkpoints_wish:
            logger.info(
                "The host platform has no %s KV cache, so it stays unquantized.", checkpoints_wish
            )
            cache.cache_dtype = "auto"

        # Else vLLM kills the engine the moment that it has asked it to stop.
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(SHUTDOWN_SECONDS))

        # Weights stream faster from huge pages, for which torch then asks the kernel.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

        executor = parallel.distributed_executor_backend
        _AnyCpuPlatform.check_and_update_config(vllm_config)
        # Automatic thread binding idles a core per rank and wants a NUMA node for each. Without
        # binding, a single worker needs no process of its own either.
        if os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind":
            parallel.distributed_executor_backend = executor
            # OpenMP's threads spin for milliseconds between ops, which makes decoding many times
            # slower as soon as another process wants a core. The engine's process inherits this.
            if "OMP_WAIT_POLICY" not in os.environ:
                os.environ.setdefault("GOMP_SPINCOUNT", "10000")

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum | None,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        backend = HOST_MLA if attn_selector_config.use_mla else HOST_ATTN
        if selected_backend not in (None, backend):
            raise ValueError(f"The host platform has only {backend.name}, not {selected_backend}")
        problems = backend.get_class().validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if problems:
            raise ValueError(f"The host platform cannot run this attention: {', '.join(problems)}")
        return backend.get_path()
