from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockfp8.measure.compare.advice import LayerError, advise, best_layers
from blockfp8.measure.compare.layers import Layer, quantized_layers
from blockfp8.measure.served import open_servable
from tests.checkpoint.forms import toy_folder
from tests.cli.converting import convert


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 20)), max_size=8), st.integers(0, 30))
def test_no_other_choice_removes_more_error(pairs, budget):
    errors = [LayerError(Layer((), (), False, size), kl) for size, kl in pairs]
    subsets = (subset for n in range(len(pairs) + 1) for subset in combinations(pairs, n))
    best = max(sum(kl for _, kl in s) for s in subsets if sum(size for size, _ in s) <= budget)
    chosen = best_layers(errors, budget)
    assert sum(error.kl for error in chosen) == best
    assert sum(error.layer.extra_bytes for error in chosen) <= budget


@pytest.mark.parametrize(("format", "option"), [("fp8", "--ignore"), ("q3k", "--keep-fp8")])
def test_convert_takes_the_advice_and_grows_as_foreseen(tmp_path, format, option):
    source, before, after = (tmp_path / name for name in ("source", "before", "after"))
    toy_folder(source, width=512)
    convert(source, before, format)
    served = open_servable(str(before))
    errors = [LayerError(each, len(each.modules) ** 2) for each in quantized_layers(served)]
    advice = advise(errors, served, open_servable(str(source)), budget=500_000)
    assert advice.option == option and "model.layers.1.self_attn.k_proj" in advice.modules
    convert(source, after, format, *(word for name in advice.modules for word in (option, name)))
    growth = open_servable(str(after)).size - served.size
    assert growth == pytest.approx(advice.extra_bytes, rel=1e-3) and growth <= 500_000


def test_an_fp8_source_has_nothing_finer_to_offer(tmp_path):
    toy_folder(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "fp8", "fp8")
    served = open_servable(str(tmp_path / "fp8"))
    assert advise([LayerError(quantized_layers(served)[0], 1)], served, served, None) is None
