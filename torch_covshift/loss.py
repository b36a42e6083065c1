"""The truncated importance-weighted loss, for training any model on minibatches."""

from collections.abc import Callable

from torch import Tensor, nn

from .inputs import Data, as_ratios, positive_integer
from .ratios.truncation import chosen_level


class TruncatedLoss(nn.Module):
    """mean_i min(ratio_i, threshold) loss(prediction_i, y_i).

    Neither the threshold nor any normalisation depends on the batch, so a random batch's gradient is unbiased for that
    of the whole set.

    Args:
        num_rows: of the whole training set, over all processes.
        loss: a function of (prediction, y) that does not reduce over rows, such as
            ``nn.CrossEntropyLoss(reduction="none")``; by default the squared error.
        threshold: where ratios are cut; by default sqrt(num_rows * second_moment).
        second_moment: V^2, a bound on the mean squared ratio under the source; default 1.
    """

    def __init__(
        self,
        num_rows: int,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        threshold: float | None = None,
        second_moment: float | None = None,
    ) -> None:
        super().__init__()
        self.threshold = chosen_level(positive_integer(num_rows, "num_rows"), threshold, second_moment)
        self.loss = _squared_error if loss is None else loss

    def forward(self, prediction: Tensor, y: Tensor, ratios: Data) -> Tensor:
        """The loss of a batch, as one number. Outputs are averaged.

        Args:
            prediction: (b, ...).
            y: (b, ...) labels.
            ratios: (b,), untruncated. They get no gradient.
        """
        weights = as_ratios(ratios).detach().reshape(-1).clamp_max(self.threshold)
        if len(weights) != len(prediction):
            raise ValueError(f"ratios has {len(weights)} rows, but prediction has {len(prediction)}: pass the batch's")
        losses = self.loss(_like_labels(prediction, y), y)
        if losses.shape[:1] != weights.shape:
            raise ValueError(
                f"loss must return values for each row, not shape {tuple(losses.shape)}: use reduction='none'"
            )
        losses = _at_least_float32(losses)
        return (losses.movedim(0, -1) * weights.to(losses)).mean()

    def extra_repr(self) -> str:
        return f"threshold={self.threshold:g}"


def _like_labels(prediction: Tensor, y: Tensor) -> Tensor:
    """A column against a vector would broadcast to every pair of rows."""
    return prediction.reshape(y.shape) if prediction.numel() == y.numel() == len(prediction) else prediction


def _squared_error(prediction: Tensor, y: Tensor) -> Tensor:
    if prediction.shape != y.shape:
        raise ValueError(f"y has shape {tuple(y.shape)}, but prediction has {tuple(prediction.shape)}")
    return (_at_least_float32(prediction) - y).square()


def _at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype.itemsize >= 4 and values.is_floating_point() else values.float()
