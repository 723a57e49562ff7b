"""Converts a model to Q3_K with llama.cpp's quantizer, and an importance matrix of the same text.

blockfp8 serves the folder, so `blockfp8 compare` can hold it against our own conversion.
"""

import ctypes
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from llama_cpp._ggml import libggml
from torch import Tensor

from blockfp8.checkpoint.model import Checkpoint
from blockfp8.cli.convert_command import CALIBRATION_TOKENS
from blockfp8.convert import Conversion
from blockfp8.convert.calibration import Calibrator, Store
from blockfp8.convert.calibration.model import Tokens
from blockfp8.convert.reader import Matrix
from blockfp8.convert.target import Calibration, Request, Target
from blockfp8.formats import q3k
from blockfp8.text.calibration import built_in_prompts

CALIBRATION = Calibration(built_in_prompts(), CALIBRATION_TOKENS)


def quantize(weight: Tensor, importance: Tensor) -> q3k.Q3KTensor:
    blocks = torch.empty(q3k.FORMAT.stored_shape(weight.shape), dtype=torch.uint8)
    source, result, means = (ctypes.c_void_p(t.data_ptr()) for t in (weight, blocks, importance))
    span = map(ctypes.c_int64, (0, *weight.shape))
    libggml.ggml_quantize_chunk(int(GGMLQuantizationType.Q3_K), source, result, *span, means)
    return q3k.Q3KTensor(blocks)


class ImportanceMatrix(Calibrator):
    """As in llama-imatrix: each input's mean square in the source, and for each expert apart."""

    @torch.no_grad()
    def run(self, target: Target, store: Store) -> Any:
        def multiply(matrix: Matrix, tokens: Tokens) -> Tensor:
            weight = self.model.matrix(matrix)
            if target.encodings.get(matrix.weight.name) == q3k.ENCODING:
                store(matrix, quantize(weight, tokens.inputs.square().mean(0)), 0)
            return tokens.inputs @ weight.T

        self.model.logprobs(self.windows, multiply, scored=slice(1))


class PeerConversion(Conversion):
    def _calibrator(self, source: Checkpoint, folder: Path, notes: list[str]) -> Calibrator:
        return ImportanceMatrix(source, folder, CALIBRATION, self.output.new_q3k)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or an id on the Hugging Face Hub")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    options = parser.parse_args()
    PeerConversion(options.model, options.out, Request("q3k")).run(1, lambda size: None)
