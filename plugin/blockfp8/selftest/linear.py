"""Checks of the quantizers and the linear op."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockfp8.backends.base import Packed
from blockfp8.backends.reference import Reference
from blockfp8.formats import Quantized, format_of, fp8, q3k
from blockfp8.formats.fp8 import ACTIVATION_BLOCK, FP8, GROUP, WEIGHT_BLOCK, Block, FP8Tensor
from blockfp8.selftest.subject import (
    Case,
    Fault,
    Subject,
    random_values,
    random_weight,
    rounded_inputs,
    row_errors,
    within,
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
        bf16 = torch.bfloat16
        yield Case("quantizer, ties", partial(self._quantizer, rounding_probes().to(bf16)))
        yield Case("tensor-wide quantizer", partial(self._rows, torch.randn(1, 70001).to(bf16)))
        yield self._product_case(3, 208, 1100)
        yield self._product_case(261, 592, 300, lead=64)
        if self.takes(q3k.BLOCK):
            yield self._product_case(35, 136, 600, lead=131, block=q3k.BLOCK)
        if self.has_weight_only:
            yield self._weight_only_case(19, 72, 300, torch.bfloat16)
        if self.device.type == "cuda":
            # More tiles than SMs, so that persistent kernels come round again.
            yield self._product_case(261, (self.sm_count // 2 + 1) * GROUP + 16, 256)
            # Few tiles and a long depth, which stream-K and Triton split among SMs.
            yield self._product_case(19, 136, 3200)
            yield Case("CUDA graph replay", self._graph_replay)

    def further_cases(self) -> Iterator[Case]:
        for dtype in fp8.REAL_DTYPES:
            if self.backend.declines(WEIGHT_BLOCK, dtype):
                continue
            wide = random_values((37, 700), ACTIVATION_BLOCK).to(dtype)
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
            for shape in (1, 1, 1), (2, 129, 127), (5, 64, 4100), (33, 576, 576), (130, 200, 257):
                yield self._product_case(*shape, dtype=dtype)
        for block in (1, -1), (1, GROUP):
            if self.takes(block):
                yield self._product_case(19, 200, 300, block=block)
        if self.takes(q3k.BLOCK):
            for shape in (1, 1, 256), (1, 130, 4096), (70, 200, 512):
                yield self._product_case(*shape, dtype=torch.float32, block=q3k.BLOCK)
            yield Case("Q3_K, NaN and infinity", partial(self._spoiled_rows, q3k.BLOCK))
        if self.has_weight_only:
            yield self._weight_only_case(70, 200, 1100, torch.float16, block=(1, -1))
        if self.device.type == "cuda":  # so long that each thread block comes round again
            long = torch.randn(1, 9_000_016, dtype=torch.bfloat16)
            yield Case("tensor-wide quantizer, long", partial(self._rows, long))
            yield Case("tensor-wide quantizer in a CUDA graph", self._rows_replay)
        yield Case("the same bits twice", self._repeatable)
        yield Case("no tokens", self._no_tokens)
        yield Case("every code decodes exactly", self._every_code)
        yield Case("NaN and infinity stay in their rows", self._spoiled_rows)

    def _product_case(
        self,
        tokens: int,
        features: int,
        depth: int,
        lead: int = 0,
        dtype: torch.dtype = torch.bfloat16,
        block: Block = WEIGHT_BLOCK,
    ) -> Case:
        def run() -> float:
            x, weight = self._problem(tokens, features, lead + depth, dtype, block)
            x = x[:, lead:]
            return self._error(self._linear(x, self.pack(weight), lead), x, weight, lead)

        kind = f"{format_of(block).name} with scales per {block}"
        return Case(f"{tokens} x {features} x {depth}, {dtype}, {kind}", run)

    def _weight_only_case(
        self,
        tokens: int,
        features: int,
        depth: int,
        dtype: torch.dtype,
        block: Block = WEIGHT_BLOCK,
    ) -> Case:
        def run() -> float:
            x, weight = self._problem(tokens, features, depth, dtype, block)
            x[:, :5] = 0
            inputs = x[:, 5:].to(self.device), *self.pack(weight)
            got = self.launch(self.backend.ops.weight_only_linear, *inputs, 5)
            want = x.double() @ weight.dequantize().double().T
            return within(row_errors(got, want).max(), self.tolerance(dtype))

        return Case(f"{tokens} x {features} x {depth}, {dtype}, weight-only", run)

    def _quantizer(self, x: Tensor, lead: int = 0, pow2: bool = False) -> float:
        got = self.launch(self.backend.ops.quantize, x.to(self.device), lead, pow2)
        return _same_bits(got, Reference.ops.quantize(x, lead, pow2))

    def _rows(self, x: Tensor, pow2: bool = False) -> float:
        got = self.launch(self.backend.ops.quantize_rows, x.to(self.device), pow2)
        return _same_bits(got, Reference.ops.quantize_rows(x, pow2))

    def _rows_replay(self) -> float:
        """Capturing fails if anything waits for the host."""
        x = torch.randn(1, 70001, dtype=torch.bfloat16)
        placeholder = 9 * x.to(self.device)
        replay = self.captured(
            partial(self.launch, self.backend.ops.quantize_rows, placeholder, False)
        )
        placeholder.copy_(x)
        return _same_bits(replay(), Reference.ops.quantize_rows(x, False))

    def _repeatable(self) -> float:
        x, weight = self._problem(5, 136, 4200)
        packed = self.pack(weight)
        if not torch.equal(self._linear(x, packed), self._linear(x, packed)):
            raise Fault("two runs on one input differ")
        return 0.0

    def _no_tokens(self) -> float:
        x, weight = self._problem(0, 64, 256)
        if (shape := self._linear(x, self.pack(weight)).shape)[0] or shape[1] < 64:
            raise Fault(f"the result has shape {tuple(shape)}")
        return 0.0

    def _every_code(self) -> float:
        # With pow2 scales, a 448 times one code is a single exact product, even in bfloat16.
        values = pad(finite_codes().view(torch.uint8), (0, 2)).view(FP8)
        rotations = torch.stack([values.view(torch.uint8).roll(row) for row in range(GROUP)])
        weight = FP8Tensor(rotations.view(FP8), torch.ones(1, 2))
        x = torch.eye(256, dtype=torch.bfloat16, device=self.device) * 256
        for rows in slice(None), slice(1):  # one token can take another path
            got = self.launch(self.backend.ops.linear, x[rows], *self.pack(weight), 0, True)
            if wrong := int((got.cpu() != weight.dequantize().T[rows] * 256).sum()):
                raise Fault(f"{wrong} of {got.numel()} weights came out changed")
        return 0.0

    def _spoiled_rows(self, block: Block = WEIGHT_BLOCK) -> float:
        x, weight = self._problem(9, 128, 300, block=block)
        x[1, 5], x[4, 299], x[8, 130] = torch.nan, torch.inf, -torch.inf
        got = self._linear(x, self.pack(weight)).cpu()
        sound = x.isfinite().all(dim=1)
        if got[~sound].isfinite().any():
            raise Fault("a row with NaN or infinity gave finite results")
        return self._error(got[sound], x[sound], weight)

    def _graph_replay(self) -> float:
        x, weight = self._problem(3, 136, 2200)
        packed, placeholder = self.pack(weight), torch.zeros_like(x, device=self.device)
        replay = self.captured(partial(self._linear, placeholder, packed))
        errors = []
        for fresh in x, x.flip(1):
            placeholder.copy_(fresh)
            errors.append(self._error(replay(), fresh, weight))
        return max(errors)

    @staticmethod
    def _problem(
        tokens: int,
        features: int,
        depth: int,
        dtype: torch.dtype = torch.bfloat16,
        block: Block = WEIGHT_BLOCK,
    ) -> tuple[Tensor, Quantized]:
        x = random_values((tokens, depth), ACTIVATION_BLOCK).to(dtype)
        return x, random_weight((features, depth), block)

    def _linear(self, x: Tensor, packed: Packed, lead: int = 0) -> Tensor:
        return self.launch(self.backend.ops.linear, x.to(self.device), *packed, lead, False)

    def _error(self, got: Tensor, x: Tensor, weight: Quantized, lead: int = 0) -> float:
        want = rounded_inputs(pad(x, (lead, 0)), weight) @ weight.dequantize().double().T
        return within(row_errors(got, want).max(), self.tolerance(x.dtype))
