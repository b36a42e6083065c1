"""The weighted log loss, as a function of the rows' scores."""

import torch
from torch import Tensor

_LEAST_CURVATURE = 1e-30  # keeps every weight positive, where a probability has rounded to 0 or 1
_LARGEST_WORKING_LABEL = 1e3  # slope over curvature: on a badly misclassified row it would drown all others


def probabilities(scores: Tensor) -> Tensor:
    """(n, classes) from scores (n, classes), or for two classes from the second one's log odds (n, 1)."""
    return torch.cat([-scores, scores], -1).sigmoid() if scores.shape[-1] == 1 else scores.softmax(-1)


class LogLoss:
    """sum_i w_i * -log p(y_i | x_i), for class numbers ``codes`` (n,) below ``classes`` and ``weights`` (n,).

    Scores are (n, k), with k = 1 for two classes and otherwise one column for each.
    """

    def __init__(self, codes: Tensor, weights: Tensor, classes: int) -> None:
        self.weights = weights[:, None]
        self._is_own = codes[:, None] == torch.arange(classes, device=codes.device)
        self._scored = slice(1 if classes == 2 else 0, None)

    def best_constant(self) -> Tensor:
        """(1, k): the scores that give each class its share of the weight."""
        logarithms = (self.weights * self._is_own).sum(0, keepdim=True).log()
        return logarithms.diff() if logarithms.shape[1] == 2 else logarithms - logarithms.mean()

    def slopes(self, scores: Tensor) -> Tensor:
        """(n, k): w (p - y), the gradient in the scores."""
        return self.weights * self._errors(probabilities(scores))[:, self._scored]

    def curvatures(self, scores: Tensor) -> Tensor:
        """(n, k): w p (1 - p), the diagonal of the Hessian, kept from vanishing."""
        chances = probabilities(scores)
        errors = self._errors(chances).abs()
        curvatures = torch.where(self._is_own, chances * errors, chances * (1 - chances))
        return self.weights * curvatures.maximum(errors / _LARGEST_WORKING_LABEL + _LEAST_CURVATURE)[:, self._scored]

    def _errors(self, chances: Tensor) -> Tensor:
        """p - y. For a row's own class it is summed from the others, as p - 1 would lose its digits near 1."""
        others = chances.masked_fill(self._is_own, 0)
        return torch.where(self._is_own, -others.sum(1, keepdim=True), others)
