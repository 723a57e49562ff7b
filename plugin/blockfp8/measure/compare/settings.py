"""Turns the options of `vllm serve` into those of an engine that only scores text."""

from argparse import Namespace
from functools import cache
from typing import NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from blockfp8.measure.compare.divergence import CANDIDATES
from blockfp8.measure.compare.engine import Side
from blockfp8.measure.compare.errors import CompareError

METHOD = "blockfp8"
CONTEXT = 1024  # unless --max-model-len sets another
CPU_KV_BLOCKS = 1024  # clearing the usual 4 GiB would take longer than a small model's scoring
WEIGHTS_SHARE = 0.8  # of a GPU's memory; scoring needs the rest


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CompareError(f"neither compare nor `vllm serve` takes these options: {message}")


@cache
def _parser() -> _Parser:
    return make_arg_parser(_Parser(allow_abbrev=False))


def parse(side: Side) -> Namespace:
    options = _parser().parse_args(list(side.arguments))
    if options.model_tag:
        raise CompareError(f"{options.model_tag!r} is no option. Did you mean --baseline?")
    if options.quantization not in (None, METHOD):
        raise CompareError(f"compare measures {METHOD}, not --quantization {options.quantization}")
    if options.revision:
        raise CompareError("--revision cannot tell the two models apart. Download it to a folder.")
    return options


def engine_args(side: Side) -> EngineArgs:
    options = parse(side)
    options.model, options.quantization = side.model, None if side.is_baseline else METHOD
    args = EngineArgs.from_cli_args(options)
    args.max_logprobs, args.logprobs_mode = CANDIDATES, "raw_logprobs"
    args.enforce_eager = True  # compiling would take longer than scoring, and would hide probes
    args.enable_prefix_caching = False  # a probe changes what the same tokens put in the cache
    args.data_parallel_size = 1  # vLLM's offline engine has one replica
    args.max_num_seqs = args.max_num_seqs or 16
    if side.is_baseline:
        _fit_baseline(args, side.size)
    if args.max_model_len in (None, -1):
        args.max_model_len = min(CONTEXT, args.create_model_config().max_model_len)
        if current_platform.is_cpu() and not args.kv_cache_memory_bytes:
            args.num_gpu_blocks_override = CPU_KV_BLOCKS
    return args


def _fit_baseline(args: EngineArgs, size: int) -> None:
    args.additional_config = {k: v for k, v in args.additional_config.items() if k != METHOD}
    args.worker_extension_cls = f"{__package__}.probe.ProbingWorker"
    if current_platform.is_cuda_alike():
        args.moe_backend = "triton"  # the others reorder the weights that a probe reads
        # It is twice the size of what is served, so the host holds what the GPUs cannot.
        per_rank = size / (args.tensor_parallel_size * args.pipeline_parallel_size)
        excess = per_rank - WEIGHTS_SHARE * current_platform.get_device_total_memory()
        args.cpu_offload_gb = max(args.cpu_offload_gb, excess / 2**30)
