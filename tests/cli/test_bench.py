import json

import pytest
from typer.testing import CliRunner

from blockfp8.cli import app
from blockfp8.measure import bench_experts, bench_linear, bench_quantizers, peers, timing


def test_the_report_is_consistent_and_survives_a_failing_peer(monkeypatch, tmp_path):
    def broken(x):
        raise RuntimeError("no kernel [for] this card")

    for device in "cpu", "cuda":
        monkeypatch.setitem(bench_linear.SHAPES, device, [(256, 384)])
        monkeypatch.setitem(bench_linear.TOKEN_COUNTS, device, [1, 9])
        monkeypatch.setitem(
            bench_experts.LAYERS, device, [bench_experts.Layer("toy", 6, 256, 128, 1)]
        )
        monkeypatch.setitem(bench_experts.TOKEN_COUNTS, device, [1, 9])
        monkeypatch.setitem(bench_quantizers.SHAPES, device, (64, 1024))
    monkeypatch.setattr(peers, "ROTATION_BYTES", 1 << 20)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(
        bench_linear, "peers", lambda weight: peers.peers(weight) | {"broken": broken}
    )

    result = CliRunner().invoke(app, ["bench", "--json", str(tmp_path / "report.json")])
    assert result.exit_code == 0, result.exception
    assert "broken could not run: no kernel [for] this card" in result.output
    assert all(column in result.output for column in ("µs", "TFLOPS", "GB/s", "ceiling", "bf16"))

    rows = json.loads((tmp_path / "report.json").read_text())["measurements"]
    quantizers = {row["layer"]: row for row in rows if row["tokens"] == 64}
    assert list(quantizers) == ["Quantizer, 1x128, K=1024", "Quantizer, tensor-wide, K=1024"]
    assert all(row["speedups"]["copy"] > 0 for row in quantizers.values())
    rows = [row for row in rows if row["layer"] not in quantizers]
    assert {row["tokens"] for row in rows} == {1, 9}
    assert {row["layer"] for row in rows} == {"Linear, N=256, K=384", "Experts of toy"}
    for row in rows:  # both layers have as many weights for a token
        assert row["tflops"] * row["seconds"] == pytest.approx(2 * row["tokens"] * 256 * 384 / 1e12)
        assert row["speedups"] and "broken" not in row["speedups"]
