"""Train an encoder end to end through RidgeHead, under covariate shift.

The label depends on 2 directions among 30 features, and the target is shifted along one of them. Each step fits the
head to half of a batch and scores it on the other half, with both weighted by the truncated likelihood ratio.
"""

import argparse

import torch
from torch import nn

import torch_covshift as cs

FEATURES, ROWS, BATCH = 30, 3000, 400


def sample(directions, shift):
    x = torch.randn(ROWS, FEATURES) + shift * directions[:, 0]
    u, v = (x @ directions).T
    return x, (1.5 * u).sin() + 0.5 * u * v + 0.1 * torch.randn(ROWS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer steps")
    steps = 60 if parser.parse_args().quick else 300
    torch.manual_seed(0)
    directions = torch.linalg.qr(torch.randn(FEATURES, 2)).Q
    (x, y), (x_target, y_target) = sample(directions, 0.0), sample(directions, 1.0)
    ratios = cs.ratios.Classifier().fit(source=x, target=x_target)(x)
    weights = cs.truncate(ratios)

    encoder = nn.Sequential(nn.Linear(FEATURES, 32), nn.GELU(), nn.Linear(32, 4))
    head = cs.RidgeHead(cs.kernels.RBF(), penalty=1e-3, learn_penalty=True)
    criterion = cs.TruncatedLoss(ROWS)
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=5e-3)

    @torch.no_grad()
    def report(stage):
        prediction = head(encoder(x), y, encoder(x_target), weights)
        print(f"target error {stage}: {(prediction - y_target).square().mean():.3f}")

    report("before training")
    for step in range(1, steps + 1):
        support, query = torch.randperm(ROWS)[:BATCH].chunk(2)
        prediction = head(encoder(x[support]), y[support], encoder(x[query]), weights[support])
        optimiser.zero_grad()
        criterion(prediction, y[query], ratios[query]).backward()
        optimiser.step()
        if step % (steps // 3) == 0:
            report(f"after {step} steps")

    raw = cs.KernelRidge(cs.kernels.RBF(FEATURES**0.5), penalty=1e-4).fit(x, y, weights)
    print(f"target error of kernel ridge on the raw features: {(raw(x_target) - y_target).square().mean():.3f}")
    print("the noise alone gives 0.010")


if __name__ == "__main__":
    main()
