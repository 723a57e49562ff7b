import ctypes
import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from blockfp8.cli import app, bench_command
from blockfp8.formats.fp8 import TENSOR_BLOCK
from blockfp8.measure import ceiling, timing
from blockfp8.measure.bench import BackendCandidates, Benchmark, Measurement, Problem
from blockfp8.measure.bench_experts import ExpertsWorkload
from blockfp8.measure.bench_linear import LinearWorkload
from blockfp8.measure.bench_q3k import Q3KWorkload
from blockfp8.measure.bench_quantizers import QuantizerWorkload
from blockfp8.measure.ceiling import Ceiling
from blockfp8.measure.peers import LINEAR_PEERS, LinearPeer
from blockfp8.ops.selection import local_devices

DEVICE = local_devices()[0].type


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
        ExpertsWorkload("toy", 6, 256, 128, 1, [1, 9]),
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
