"""Checks of the quantizers and a linear layer."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Input, Packed
from blockfp8.backends.reference import Reference
from blockfp8.backends.variants import Operands, sm_count
from blockfp8.formats import Quantized, fp8
from blockfp8.formats.fp8 import FP8, GROUP, FP8Tensor
from blockfp8.selftest.subject import (
    Case,
    Fault,
    Subject,
    error_within,
    random_input,
    random_weight,
    rounded,
)


def finite_codes() -> Tensor:
    codes = torch.arange(256, dtype=torch.uint8)
    return codes[codes & 0x7F != 0x7F].view(FP8)


def rounding_probes() -> Tensor:
    """Each tie between two codes and its float32 neighbours, under scales that are not round."""
    values = finite_codes().float().sort().values
    ties = (values[1:] + values[:-1]) / 2
    probes = torch.cat([values, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    rows = pad(probes, (0, -len(probes) % (GROUP - 1))).view(-1, GROUP - 1)
    rows = pad(rows, (0, 1), value=fp8.MAX_VALUE)
    return torch.cat([rows * scale for scale in (1, 3, 0.7, 1e-3, 1e-14, 0, 97.3)])


def _same_bits(got: Iterable[Tensor], want: Iterable[Tensor]) -> float:
    for name, ours, theirs in zip(("codes", "scales"), got, want, strict=True):
        if wrong := int((ours.cpu() != theirs).sum()):
            raise Fault(f"{wrong} of {theirs.numel()} {name} differ from the definition")
    return 0.0


class LinearChecks(Subject):
    def short_cases(self) -> Iterator[Case]:
        if fp8.E4M3 in self.variant.activations:
            yield Case("quantizer, ties", partial(self._quantizer, rounding_probes().bfloat16()))
            yield Case(
                "tensor-wide quantizer", partial(self._rows, torch.randn(1, 70001).bfloat16())
            )
        for operands in self.usual_operands():
            yield self._product_case(operands, 3, 208, 1100)
            yield self._product_case(operands, 261, 592, 300, lead=64)
            if self.device.type == "cuda":
                # More tiles than SMs, so that persistent kernels come round again.
                features = (sm_count(self.device) // 2 + 1) * GROUP + 16
                yield self._product_case(operands, 261, features, 256)
                # Few tiles and a long depth, which is split among SMs.
                yield self._product_case(operands, 19, 136, 3200)
                yield Case("CUDA graph replay", partial(self._graph_replay, operands))

    def further_cases(self) -> Iterator[Case]:
        if fp8.E4M3 in self.variant.activations:
            yield from self._quantizer_cases()
            yield Case("every code decodes exactly", self._every_code)
            yield Case("activations that come quantized", self._quantized_input)
        for operands in (*self.usual_operands(), *self.other_operands()):
            for shape in (1, 1, 1), (2, 129, 127), (5, 64, 4100), (33, 576, 576), (130, 200, 257):
                yield self._product_case(operands, *shape)
        for operands in self.usual_operands():
            yield Case(f"the same bits twice, {operands}", partial(self._repeatable, operands))
            yield Case(f"no tokens, {operands}", partial(self._no_tokens, operands))
            yield Case(f"NaN and infinity, {operands}", partial(self._spoiled_rows, operands))

    def _quantizer_cases(self) -> Iterator[Case]:
        for dtype in self.variant.dtypes:
            wide = random_input(37, 700, dtype)
            for name, x, lead, pow2 in [
                ("ties", rounding_probes().to(dtype), 0, False),
                ("pow2 scales", rounding_probes().to(dtype), 0, True),
                ("odd offset", wide, 77, False),
                ("transposed", wide.T, 0, False),
            ]:
                yield Case(f"quantizer, {name}, {dtype}", partial(self._quantizer, x, lead, pow2))
            for name, x, pow2 in [
                ("ties", rounding_probes().to(dtype), False),
                ("pow2 scales, odd rows", wide[:, :333].contiguous(), True),
                ("one value", wide[:1, :1].contiguous(), False),
            ]:
                yield Case(f"tensor-wide quantizer, {name}, {dtype}", partial(self._rows, x, pow2))
        if self.device.type == "cuda":  # so long that each thread block comes round again
            long = torch.randn(1, 70_001 * sm_count(self.device), dtype=torch.bfloat16)
            yield Case("tensor-wide quantizer, long", partial(self._rows, long))
            yield Case("tensor-wide quantizer in a CUDA graph", self._rows_replay)

    def _product_case(
        self, operands: Operands, tokens: int, features: int, depth: int, lead: int = 0
    ) -> Case:
        def run() -> float:
            x, weight = self._problem(operands, tokens, features, lead + depth)
            results = self._linear(operands, x[:, lead:], self.pack(weight), lead)
            return self._error(operands, results, pad(x[:, lead:], (lead, 0)), weight)

        return Case(f"{tokens} x {features} x {depth}, {operands}", run)

    def _quantizer(self, x: Tensor, lead: int = 0, pow2: bool = False) -> float:
        rest = fp8.FORMAT.activations(pow2), lead, self.variant.name
        got = self.run(self.backend.quantize, x.to(self.device), *rest)
        return _same_bits(got[:2], Reference().quantize(x, *rest)[:2])

    def _rows(self, x: Tensor, pow2: bool = False) -> float:
        got = self.run(self.backend.quantize_rows, x.to(self.device), pow2, self.variant.name)
        return _same_bits(got, Reference().quantize_rows(x, pow2))

    def _rows_replay(self) -> float:
        """Capturing fails if anything waits for the host."""
        x = torch.randn(1, 70001, dtype=torch.bfloat16)
        placeholder = 9 * x.to(self.device)
        replay = self.captured(partial(self.run, self.backend.quantize_rows, placeholder, False))
        placeholder.copy_(x)
        return _same_bits(replay(), Reference().quantize_rows(x, False))

    def _quantized_input(self) -> float:
        """With a row of scales for each token, as vLLM's kernels give them."""
        operands = next(self.usual_operands())
        x, weight = self._problem(operands, 7, 136, 640)
        given = Reference().quantize(x.to(self.device), operands.activations)
        given = given._replace(scales=given.scales[:, :7].T.contiguous().T)
        return self._error(operands, self._linear(operands, given, self.pack(weight)), x, weight)

    def _repeatable(self, operands: Operands) -> float:
        x, weight = self._problem(operands, 5, 136, 4200)
        call = partial(self._linear, operands, x, self.pack(weight))
        if not all(map(torch.equal, call(), call())):
            raise Fault("two runs on one input differ")
        return 0.0

    def _no_tokens(self, operands: Operands) -> float:
        x, weight = self._problem(operands, 0, 64, 256)
        if (shape := self._linear(operands, x, self.pack(weight))[0].shape)[0] or shape[1] < 64:
            raise Fault(f"the result has shape {tuple(shape)}")
        return 0.0

    def _every_code(self) -> float:
        # With pow2 scales, a 448 times one code is a single exact product, even in bfloat16.
        operands = Operands(fp8.BLOCKWISE, fp8.E4M3_POW2, torch.bfloat16, is_pow2=True)
        values = pad(finite_codes().view(torch.uint8), (0, 2)).view(FP8)
        rotations = torch.stack([values.view(torch.uint8).roll(row) for row in range(GROUP)])
        weight = FP8Tensor(rotations.view(FP8), torch.ones(1, 2))
        x = torch.eye(256, dtype=torch.bfloat16) * 256
        for rows in slice(None), slice(1):  # one token can take another path
            for got in self._linear(operands, x[rows], self.pack(weight)):
                if wrong := int((got.cpu() != weight.dequantize().T[rows] * 256).sum()):
                    raise Fault(f"{wrong} of {got.numel()} weights came out changed")
        return 0.0

    def _spoiled_rows(self, operands: Operands) -> float:
        x, weight = self._problem(operands, 8, 128, 300)
        x[1, 5], x[4, 299], x[7, 130] = torch.nan, torch.inf, -torch.inf
        results = [got.cpu() for got in self._linear(operands, x, self.pack(weight))]
        sound = x.isfinite().all(dim=1)
        if any(got[~sound].isfinite().any() for got in results):
            raise Fault("a row with NaN or infinity gave finite results")
        return self._error(operands, [got[sound] for got in results], x[sound], weight)

    def _graph_replay(self, operands: Operands) -> float:
        x, weight = self._problem(operands, 3, 136, 2200)
        packed, placeholder = self.pack(weight), torch.zeros_like(x, device=self.device)
        replay = self.captured(partial(self._linear, operands, placeholder, packed))
        errors = []
        for fresh in x, x.flip(1):
            placeholder.copy_(fresh)
            errors.append(self._error(operands, replay(), fresh, weight))
        return max(errors)

    @staticmethod
    def _problem(
        operands: Operands, tokens: int, features: int, depth: int
    ) -> tuple[Tensor, Quantized]:
        x = random_input(tokens, depth, operands.dtype)
        return x, random_weight(operands, (features, depth))

    def _linear(self, operands: Operands, x: Input, packed: Packed, lead: int = 0) -> list[Tensor]:
        """The result of each of `launches`."""
        x = x.to(self.device) if isinstance(x, Tensor) else x
        launches = self.launches(operands, packed, len(x if isinstance(x, Tensor) else x.codes))
        return [self.run(self.backend.linear, x, packed, launch, lead) for launch in launches]

    def _error(
        self, operands: Operands, results: list[Tensor], x: Tensor, weight: Quantized
    ) -> float:
        inputs = rounded(x, weight.shape[-1], operands.activations)
        want = inputs @ weight.dequantize().double().T
        return error_within(results, want, self.tolerance(x.dtype))
