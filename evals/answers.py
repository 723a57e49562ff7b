"""One server's answers to gsm8k, through lm-eval. Each is cached as it arrives."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import blockfp8
from evals.server import QUANTIZED, serve

CACHE = Path(__file__).parents[1] / "build/gsm8k"
FILTERS = ("strict-match", "flexible-extract")
DRIFT_TEXTS = 16
CONCURRENT_REQUESTS = 512  # vLLM's --max-num-seqs decides how many of them run at once
DAY = 24 * 3600


def collect(
    model: str, args: Sequence[str], data: Path | None, limit: int | None, as_chat: bool
) -> Any:
    """Serves `model`, unless an earlier run has left all that is asked for."""
    folder = CACHE / _fingerprint(model, [*args, str(as_chat)], data)
    file = folder / f"{limit or 'all'}.json"
    if not file.exists():
        is_resumed = any(folder.glob("*.db"))
        folder.mkdir(parents=True, exist_ok=True)
        with serve(model, "--max-model-len", 2048, *args) as server:
            start = time.monotonic()
            result = ask(server.url, folder, data, limit, as_chat)
            result["time"] = {
                "seconds": round(time.monotonic() - start),
                "cpu_seconds": round(sum(sum(p.cpu_times()[:2]) for p in server.processes)),
                "threads": int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))),
                "resumed": is_resumed,
            }
        (partial := file.with_suffix(".partial")).write_text(json.dumps(result))
        partial.replace(file)
    return json.loads(file.read_text())


def task_config(data: Path | None) -> dict[str, Any]:
    """lm-eval's own gsm8k, with the same five shots before every question."""
    import lm_eval.tasks
    import yaml

    stock = Path(lm_eval.tasks.__file__).with_name("gsm8k") / "gsm8k.yaml"
    config = yaml.safe_load(stock.read_text()) | {"fewshot_config": {"sampler": "first_n"}}
    if data:
        files = {split: str(data / f"{split}.jsonl") for split in ("train", "test")}
        config |= {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
        del config["dataset_name"]
    return config


def ask(
    url: str, cache: Path, data: Path | None, limit: int | None, as_chat: bool = False
) -> dict[str, Any]:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    results = simple_evaluate(
        model="local-chat-completions" if as_chat else "local-completions",
        model_args={
            "base_url": f"{url}/v1/chat/completions" if as_chat else f"{url}/v1/completions",
            "model": "",  # whichever is served
            "tokenizer_backend": None,
            "tokenized_requests": False,
            "num_concurrent": CONCURRENT_REQUESTS,
            "timeout": DAY,
        },
        tasks=[task_config(data)],
        task_manager=TaskManager(include_defaults=False),
        limit=limit,
        apply_chat_template=as_chat,
        use_cache=str(cache / "lm-eval"),
    )
    samples = sorted(results["samples"]["gsm8k"], key=lambda sample: sample["doc_id"])
    by_filter = {name: [s for s in samples if s["filter"] == name] for name in FILTERS}
    strict = by_filter[FILTERS[0]]
    texts = ["Question: {question}\nAnswer: {answer}".format(**s["doc"]) for s in strict]
    return {
        "answers": [sample["filtered_resps"][0] for sample in strict],
        "correct": {name: [bool(s["exact_match"]) for s in by_filter[name]] for name in FILTERS},
        "prompts": hashlib.sha256("".join(s["prompt_hash"] for s in strict).encode()).hexdigest(),
        "texts": texts[:DRIFT_TEXTS],
    }


def _fingerprint(model: str, args: Sequence[str], data: Path | None) -> str:
    """Of all that an answer depends on, so that a resumed run never mixes in stale ones."""
    packages = [version(name) for name in ("vllm", "torch", "lm-eval")]
    inputs = [file for folder in (Path(model), data) if folder for file in sorted(folder.glob("*"))]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in inputs]
    digest = hashlib.sha256(json.dumps([model, list(args), packages, stamps]).encode())
    package = Path(blockfp8.__file__).parent
    for file in sorted(package.rglob("*.*")):
        # Without our flag, only the host platform has a part in the answers.
        is_used = QUANTIZED[1] in args or "host" in file.relative_to(package).parts[0]
        if is_used and file.suffix in (".py", ".so"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
