"""Cross-fitting a user's network as the classifier."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ..runtime.process import seeded_generator
from ..runtime.randomness import random_stream
from ..state import frozen_copy, saved_as
from .logistic import Block
from .samples import FOLDS, Samples

_BATCH = 256
_PATIENCE = 5  # rounds without a better validation loss
_MOST_ROUNDS = 100
_STEPS_PER_ROUND = (10, 200)  # an epoch, within these limits
_VALIDATION_ROWS = 10_000
_VALIDATION_PERIOD = 7  # one group in this many is for validation, up to about the rows above


@saved_as("NetworkScore")
@dataclass(frozen=True)
class NetworkScore:
    """The mean output of the networks of all folds."""

    networks: tuple[nn.Module, ...]

    def __call__(self, u: Tensor) -> Tensor:
        return torch.stack([_outputs(network, u) for network in self.networks]).mean(0)


@torch.inference_mode(False)
@torch.no_grad()
def cross_fit(network: nn.Module, samples: Samples, learning_rate: float, seed: int) -> tuple[NetworkScore, Tensor]:
    """Copies of the network trained on all folds but one, and held-out scores of the source and then the target."""
    device = samples.source.rows.device
    samples.require(2 * FOLDS, "a network")
    u = torch.cat([samples.units(part).to(_dtype(network)) for sample in samples for part in sample.rows.split(4096)])
    _check(frozen_copy(network, device), u[:2])
    block = Block(u, *samples.labels_and_weights())
    random = random_stream(seed, "training")
    # Dealing each sample out in turn gives every fold, and its validation rows, the same share of the target.
    places = torch.cat([sample.places(random) for sample in samples])
    period = max(_VALIDATION_PERIOD, len(u) // _VALIDATION_ROWS)
    scores = torch.empty_like(block.labels)
    networks = []
    with seeded_generator(seed, device):
        for number in range(FOLDS):
            held = places % FOLDS == number
            checks = places % period == (number + 1) % FOLDS
            training, validation = (~held & ~checks).nonzero()[:, 0], (~held & checks).nonzero()[:, 0]
            if not (len(training) and len(validation)):  # with very few groups
                training = validation = (~held).nonzero()[:, 0]
            trained = _train(copy.deepcopy(network).to(device), block, training, validation, learning_rate, random)
            networks.append(frozen_copy(trained, device))
            scores[held] = _outputs(networks[-1], u[held])
    return NetworkScore(tuple(networks)), scores


def _train(
    network: nn.Module,
    block: Block,
    training: Tensor,
    validation: Tensor,
    learning_rate: float,
    random: np.random.Generator,
) -> nn.Module:
    """AdamW on the ``training`` rows of the block, stopped early on the ``validation`` rows."""
    u, labels, weights = block
    offset = float((weights[training] @ labels[training] / weights[training].sum()).logit(1e-9))

    def loss(index: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(_outputs(network, u[index]) + offset, labels[index], weights[index])

    optimiser = torch.optim.AdamW(network.parameters(), learning_rate)
    best, best_round, lowest = copy.deepcopy(network.state_dict()), 0, math.inf
    steps = int(np.clip(len(training) // _BATCH, *_STEPS_PER_ROUND))
    for number in range(_MOST_ROUNDS):
        network.train()
        for batch in torch.from_numpy(random.integers(len(training), size=(steps, _BATCH))).to(u.device):
            with torch.enable_grad():
                loss(training[batch]).backward()
            with torch.device("cpu"):  # torch 2.11 makes the step counter on the default device
                optimiser.step()
            optimiser.zero_grad()
        network.eval()
        if (error := float(loss(validation))) < lowest:
            best, best_round, lowest = copy.deepcopy(network.state_dict()), number, error
        if number - best_round >= _PATIENCE:
            break
    if lowest == math.inf:
        raise ValueError("network gives a loss that is not finite: check its outputs, or lower learning_rate")
    network.load_state_dict(best)
    return network


def _check(network: nn.Module, u: Tensor) -> None:
    try:
        _outputs(network, u)
    except RuntimeError as error:
        raise ValueError(f"network must take rows of {u.shape[1]} features: {error}") from error


def _dtype(network: nn.Module) -> torch.dtype:
    return next(network.parameters()).dtype


def _outputs(network: nn.Module, u: Tensor) -> Tensor:
    outputs = torch.cat([network(part.to(_dtype(network))) for part in u.split(4096)])
    if outputs.shape not in ((len(u),), (len(u), 1)):
        raise ValueError(f"network must return one logit per row, not shape {tuple(outputs.shape)} for {len(u)} rows")
    return outputs.reshape(-1).double()
