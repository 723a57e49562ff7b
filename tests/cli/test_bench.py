import ctypes
import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from blockfp8.cli import app, bench_command
from blockfp8.formats.fp8 import TENSOR_BLOCK
from blockfp8.measure import bench_model, ceiling, timing
from blockfp8.measure.bench import BackendCandidates, Benchmark, Measurement, Problem
from blockfp8.measure.bench_experts import ExpertsWorkload
from blockfp8.measure.bench_linear import LinearWorkload
from blockfp8.measure.bench_model import ModelLayer, sum_steps
from blockfp8.measure.bench_q3k import Q3KWorkload
from blockfp8.measure.bench_quantizers import QuantizerWorkload
from blockfp8.measure.ceiling import Ceiling
from blockfp8.measure.peers import EXPERTS_PEERS, LINEAR_PEERS, LinearPeer, read_experts
from blockfp8.measure.schedule import Result
from blockfp8.ops.selection import local_devices
from tests.checkpoint.forms import edit_config, edit_tensors, toy_folder

DEVICE = local_devices()[0].type
EXPERTS = "model.layers.0.mlp.experts"


def raises(weight, effort):
    raise ImportError("no kernel [for] this card")


def crashes(weight, effort):
    return lambda x: [lambda: ctypes.string_at(0)]


@pytest.mark.slow
def test_the_report_is_consistent_and_survives_candidates_that_fail(monkeypatch, tmp_path):
    if DEVICE == "cuda":
        torch.cuda.caching_allocator_enable(True)  # a graph keeps a pool
    from tests.cli import test_bench as importable

    peers = LINEAR_PEERS[DEVICE] | {
        "alone": LINEAR_PEERS[DEVICE]["bf16"]._replace(is_gemm_alone=True)
    }
    peers |= {"broken": LinearPeer(importable.raises), "deadly": LinearPeer(importable.crashes)}
    workloads = [
        LinearWorkload(256, 384, [1, 9], peers),
        LinearWorkload(-1, 384, [1], peers),
        ExpertsWorkload(
            "toy", 6, 256, 128, 1, [1, 9], EXPERTS_PEERS[DEVICE] | {"read": read_experts}
        ),
        Q3KWorkload(384, 256, [1]),
        QuantizerWorkload(TENSOR_BLOCK, 64, 1024),
    ]
    monkeypatch.setattr(bench_command, "workloads_for", lambda device: workloads)
    monkeypatch.setitem(timing.EFFORTS, DEVICE, timing.Effort(1 << 17, 0))
    monkeypatch.setitem(ceiling.MATMUL_SIZES, DEVICE, 128)

    result = CliRunner().invoke(app, ["bench", "--json", str(tmp_path / "report.json")])
    assert result.exit_code == 0, result.exception
    assert "broken could not run: no kernel [for] this card" in result.output
    assert "deadly could not run: it crashed (Segmentation fault)" in result.output
    assert "Linear, N=-1, K=384 could not run" in result.output
    assert all(column in result.output for column in ("GEMM µs", "TFLOPS", "ceiling", "bf16"))

    *rows, quantizer = json.loads((tmp_path / "report.json").read_text())["measurements"]
    assert quantizer["layer"] == "Quantizer, tensor-wide, K=1024" and quantizer["speedups"]["copy"]
    rows = [row for row in rows if row["layer"] != quantizer["layer"]]
    assert {row["tokens"] for row in rows} == {1, 9}
    assert {row["layer"] for row in rows} == {workloads[index].name for index in (0, 2, 3)}
    for row in rows:  # these layers all have as many weights for a token
        assert row["tflops"] * row["seconds"] == pytest.approx(2 * row["tokens"] * 256 * 384 / 1e12)
        assert row["variant_seconds"] and not {"broken", "deadly"} & row["speedups"].keys()
    ours, theirs = rows[0], rows[0]["peer_seconds"]
    assert ours["speedups"]["bf16"] == theirs["bf16"] / ours["seconds"]
    assert ours["speedups"]["alone"] == theirs["alone"] / ours["gemm_seconds"]


@pytest.mark.slow
def test_a_models_own_layers_are_timed_and_summed(monkeypatch, tmp_path):
    if DEVICE == "cuda":
        torch.cuda.caching_allocator_enable(True)
    toy_folder(folder := tmp_path / r"[b]$\x$")
    shapes = {"gate_up_proj": (4, 768, 256), "down_proj": (4, 256, 384)}
    edit_tensors(folder, {f"{EXPERTS}.{name}": torch.ones(size) for name, size in shapes.items()})
    edit_config(folder, num_experts_per_tok=2)
    monkeypatch.setitem(bench_model.TOKENS, DEVICE, (1, 3, 9))
    monkeypatch.setitem(timing.EFFORTS, DEVICE, timing.Effort(1 << 17, 0))
    monkeypatch.setitem(ceiling.MATMUL_SIZES, DEVICE, 128)
    files = "--json", str(tmp_path / "report.json"), "--plot", str(tmp_path / "speed.svg")
    result = CliRunner().invoke(app, ["bench", str(folder), "--tp", "2", *files])
    assert result.exit_code == 0, result.output

    report = json.loads((tmp_path / "report.json").read_text())
    backend = report["steps"][0]["backend"]
    rows = [row for row in report["measurements"] if row["backend"] in (backend, "torch")]
    head = "1 x lm_head: Unquantized, N=32, K=256"
    assert {row["layer"] for row in rows} == {
        "2 x self_attn.q_proj+k_proj+v_proj: Linear, N=384, K=256",
        "2 x self_attn.o_proj: Linear, N=256, K=128",
        "2 x mlp.gate_proj+up_proj: Linear, N=320, K=256",
        "2 x mlp.down_proj: Linear, N=256, K=160",
        "2 x mlp.gate: Unquantized, N=4, K=256",
        "1 x mlp.experts: Experts of E=4, K=256, width 256, top 2",  # two of their three blocks
        head,
    }
    steps = [step for step in report["steps"] if step["backend"] == backend]
    assert [(s["kind"], s["tokens"]) for s in steps] == [
        ("decode", 1),
        ("decode", 3),
        ("prefill", 9),
    ]
    prefill = [row for row in rows if row["tokens"] == (1 if row["layer"] == head else 9)]
    ours = sum(int(row["layer"][0]) * row["seconds"] for row in prefill)
    bf16 = sum(int(r["layer"][0]) * r["peer_seconds"].get("bf16", r["seconds"]) for r in prefill)
    assert (steps[2]["seconds"], steps[2]["peer_seconds"]["bf16"]) == pytest.approx((ours, bf16))
    picture = (tmp_path / "speed.svg").read_text()
    assert all(word in picture for word in (folder.name, "roofline", "bf16"))


def test_a_step_charges_each_peer_for_the_whole_of_every_layer():
    def result(layer, seconds, gemm, peers):
        row = Measurement(
            layer.name, 1, "cutlass", seconds, 0, 0, 0.5, gemm, 0, 0, {}, peers, {}, {}
        )
        return Result(layer.name, [row])

    workload = Q3KWorkload(0, 0, [1])
    linear, experts = (ModelLayer(n, workload, {1: (c, 1)}) for n, c in [("a", 2), ("b", 1)])
    results = [
        result(linear, 10, 7, {"deepgemm": 8, "marlin": 20, "bf16": 30, "triton": 11}),
        result(experts, 100, None, {"vllm moe": 200}),
    ]
    [step] = sum_steps([linear, experts], results)
    assert (step.seconds, step.roofline_seconds) == (120, 60)
    assert step.peer_seconds == {"deepgemm": 2 * (8 + 3) + 200, "marlin": 2 * 20 + 200}
    assert sum_steps([linear, experts], results[:1]) == []


def test_sound_variants_are_reported_when_the_chosen_one_is_excluded():
    def idle():
        return [lambda: None]

    excluded = dict.fromkeys(["ours", "ours bad"], "it crashed")
    benchmark = Benchmark(
        torch.device("cpu"), timing.Effort(0, 0), Ceiling(1, 1, 1), excluded, print, {}
    )
    problem = Problem(
        "toy", 1, 1, 1, {"ours": BackendCandidates(idle, {"bad": idle, "good": idle})}, {}
    )
    [row] = benchmark.measure(problem)
    assert (
        row.seconds is None and list(row.variant_seconds) == ["good"] and row.failures == excluded
    )
    assert bench_command._faster_variant(row, noise=1.03).startswith("good in ")


def test_a_variant_that_beats_the_choice_is_marked():
    row = Measurement("", 1, "", 9, 0, 0, 0, 6, 0, 0, {}, {}, {"narrow": 6, "wide": 4}, {})
    assert bench_command._faster_variant(row, noise=1.03) == "wide 1.50"
    assert not bench_command._faster_variant(replace(row, gemm_seconds=4.1), noise=1.03)
