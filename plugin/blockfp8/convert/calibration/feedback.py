"""Rounds a matrix to Q3_K so that its outputs on sample inputs change least.

With inputs X and H = XᵀX = RRᵀ for an upper triangular R, the squared error of the outputs is
‖(W - Q)R‖². Column j of that product involves only columns up to j of W - Q. So columns are rounded
in order, each to the value that best makes up for those before it. This is GPTQ (Frantar et al.,
2022).
"""

import torch
from torch import Tensor

from blockfp8.backends.cpu import Cpu
from blockfp8.formats.q3k import BLOCK_BYTES, COLUMNS, Q3KTensor

# Each column's energy is raised by this share of the mean, so that H can always be factored.
DAMPING = 0.01
# And by this share of itself, times the columns for each token. From few tokens, as an expert gets,
# most of the correlation between columns is chance.
SHRINKAGE = 0.5


class Inputs:
    """What a layer's inputs say of its columns."""

    def __init__(self, x: Tensor, emphasis: Tensor) -> None:
        """`emphasis` is how much each token's error counts, before it is squared."""
        emphasis = emphasis / emphasis.abs().max()
        weighted = (x * emphasis[:, None]).numpy()
        # numpy sees that the product is symmetric, and does half of the work.
        hessian = torch.from_numpy(weighted.T @ weighted)
        energy = hessian.diagonal()
        self._order = _order(energy)
        # Tokens of unequal emphasis tell as much as this many equal ones.
        tokens = float(emphasis.square().sum().square() / emphasis.pow(4).sum())
        energy += SHRINKAGE * len(energy) / tokens * energy + DAMPING * energy.mean()
        backwards = self._order.flip(0)
        self._factor = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)

    def round(self, weight: Tensor) -> tuple[Q3KTensor, Tensor]:
        """Also gives the rounded values, which are NaN if Q3_K cannot hold the weight."""
        factor, order = self._factor, self._order
        carried = torch.zeros_like(weight)  # (W - Q)R, over the columns that are rounded so far
        rounded = weight[:, order]
        blocks = torch.empty(len(weight), len(order) // COLUMNS, BLOCK_BYTES, dtype=torch.uint8)
        for start in range(0, len(order), COLUMNS):
            here, later = slice(start, start + COLUMNS), slice(start + COLUMNS, None)
            within = factor[here, here]
            shift = torch.linalg.solve_triangular(within, carried[:, here], upper=True, left=False)
            blocks[:, order[start] // COLUMNS], values = Cpu.quantize_q3k_with_feedback(
                rounded[:, here] + shift, order[here] % COLUMNS, within
            )
            carried[:, later].addmm_(rounded[:, here] - values, factor[here, later])
            rounded[:, here] = values
        return Q3KTensor(blocks.flatten(1)), rounded[:, order.argsort()]


def _order(energy: Tensor) -> Tensor:
    """The columns that matter most go first, while most others can still make up for them.

    A block's columns stay together, since its scales are chosen when its turn comes.
    """
    by_block = energy.view(-1, COLUMNS)
    within = by_block.argsort(descending=True, stable=True)
    blocks = by_block.sum(1).argsort(descending=True, stable=True)
    return (within[blocks] + COLUMNS * blocks[:, None]).flatten()
