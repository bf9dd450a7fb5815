"""Trades off two objectives with BoTorch, on cobnut's multi-task GP, and plots the progress.

python examples/bayesian_optimisation.py --plot progress.png    # needs botorch and matplotlib
"""

import argparse

import torch
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import BraninCurrin
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from botorch.utils.sampling import draw_sobol_samples
from matplotlib.figure import Figure

from cobnut.integrations.botorch import KroneckerMultiTaskGP

FIRST_POINTS, POINTS_A_ROUND = 8, 2


def optimise(problem, rounds):
    """Returns every point tried, in order."""
    x = draw_sobol_samples(problem.bounds, FIRST_POINTS, 1).squeeze(1)
    y = problem(x)
    for number in range(1, rounds + 1):
        model = KroneckerMultiTaskGP(x, y, kernel="matern52").fit()
        sampler = SobolQMCNormalSampler(torch.Size([64]))
        gain = qLogNoisyExpectedHypervolumeImprovement(model, problem.ref_point, x, sampler, prune_baseline=True)
        new_x, _ = optimize_acqf(gain, problem.bounds, POINTS_A_ROUND, num_restarts=4, raw_samples=128, sequential=True)
        x, y = torch.cat([x, new_x]), torch.cat([y, problem(new_x)])
        print(f"round {number}: hypervolume {hypervolume(problem, x):.1f} of at most {problem.max_hv:.1f}")
    return x


def hypervolume(problem, x):
    return DominatedPartitioning(problem.ref_point, problem(x, noise=False)).compute_hypervolume().item()


def plot(problem, x, path):
    figure, counts = Figure(figsize=(10, 4), layout="constrained"), range(FIRST_POINTS, len(x) + 1)
    progress, objectives = figure.subplots(1, 2)
    unguided = draw_sobol_samples(problem.bounds, len(x), 1).squeeze(1)
    for label, points in (("qLogNEHVI on cobnut's GP", x), ("Sobol points", unguided)):
        progress.plot(counts, [hypervolume(problem, points[:count]) for count in counts], label=label)
    progress.axhline(problem.max_hv, color="grey", linestyle="--", label="the best possible")
    progress.set(xlabel="evaluations", ylabel="hypervolume")
    progress.legend()
    dots = objectives.scatter(*(-problem(x, noise=False)).mT.cpu(), c=range(1, len(x) + 1))
    objectives.set(xlabel="Branin (lower is better)", ylabel="Currin (lower is better)", xscale="log")
    figure.colorbar(dots, label="evaluation")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--plot", default="progress.png")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(1)
    problem = BraninCurrin(noise_std=[1.0, 0.1], negate=True).to(options.device, torch.float64)
    tried = optimise(problem, options.rounds)
    plot(problem, tried, options.plot)
