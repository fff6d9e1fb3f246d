"""The training loop: Muon updates the large weight matrices, and AdamW all other parameters."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

from nr_positioning.training.networks.dataset import TrainingExamples
from nr_positioning.training.networks.transformer import MixtureDensityNetwork

type BatchSampler = Callable[[], tuple[Tensor, Tensor]]  # returns the features and targets of a new batch

EPSILON = 1e-9  # Assumed: avoids a division by zero.


@dataclass(frozen=True)
class OptimizerParameters:
    """Settings of the two optimizers."""

    warm_up_fraction: float = 0.03  # Of the steps. Assumed.
    max_gradient_norm: float = 2.0  # Assumed.
    adam_betas: tuple[float, float] = (0.9, 0.99)  # Assumed.
    min_muon_dimension: int = 16  # Muon updates the matrices with at least this many rows and columns. Assumed.
    muon_weight_decay: float = 0.05  # Assumed.
    muon_momentum: float = 0.95  # Assumed: the default of `torch.optim.Muon`.
    muon_update_rms: float = 0.2  # Assumed: matches AdamW's updates, so that one learning rate serves both.
    newton_schulz_iteration_count: int = 5  # Assumed: the default of `torch.optim.Muon`.
    newton_schulz_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)  # Assumed: likewise.


PARAMETERS = OptimizerParameters()


def create_batch_sampler(rng: np.random.Generator, sources: Sequence[tuple[TrainingExamples, int]]) -> BatchSampler:
    """Return a function that draws one batch from `sources` at each call, using `rng` and with replacement.

    A source is a pair of examples and the number of them in each batch. Empty sources are skipped.
    """
    device = _select_device()
    device_sources = [
        (torch.from_numpy(examples.features).to(device), torch.from_numpy(examples.target).to(device), count)
        for examples, count in sources
        if len(examples)
    ]

    def draw_batch() -> tuple[Tensor, Tensor]:
        """Draw the features, in single precision, and the targets of one batch."""
        feature_batches = []
        target_batches = []
        for features, target, count in device_sources:
            indices = rng.integers(len(target), size=count)
            feature_batches.append(features[indices])
            target_batches.append(target[indices])
        return torch.cat(feature_batches).float(), torch.cat(target_batches)

    return draw_batch


@contextmanager
def _configure_cpu() -> Iterator[None]:
    """Use one thread and flush denormal numbers to zero, and undo these process-wide settings afterwards."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # the network is too small to gain from more threads, which are slow on a busy machine
    torch.set_flush_denormal(True)  # the gradients of unlikely components underflow, and denormals are slow on a CPU
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(thread_count)


@_configure_cpu()
def train_network(
    network: MixtureDensityNetwork, draw_batch: BatchSampler, step_count: int, learning_rate: float, progress_label: str
) -> MixtureDensityNetwork:
    """Return a copy of `network` that was trained on `step_count` batches from `draw_batch`.

    The loss is the mean negative log-likelihood. Muon updates the large weight matrices, and AdamW all other weights.
    The rate rises linearly towards `learning_rate`, and then falls linearly to zero. The progress bar shows
    `progress_label`.
    """
    network = copy.deepcopy(network).to(_select_device())
    all_weights = list(network.parameters())
    muon_weights = [weight for weight in all_weights if _is_large_matrix(weight)]
    momenta = [torch.zeros_like(weight) for weight in muon_weights]
    adam_weights = [weight for weight in all_weights if not _is_large_matrix(weight)]
    adam = torch.optim.AdamW(adam_weights, betas=PARAMETERS.adam_betas, fused=True)

    for step in trange(step_count, desc=progress_label, unit=" steps", disable=None):
        network.zero_grad()
        network.compute_negative_log_likelihood(*draw_batch()).mean().backward()
        nn.utils.clip_grad_norm_(all_weights, PARAMETERS.max_gradient_norm)
        warm_up_factor = (step + 1) / (PARAMETERS.warm_up_fraction * step_count + 1)
        current_rate = learning_rate * min(warm_up_factor, 1 - step / step_count)
        adam.param_groups[0]["lr"] = current_rate
        adam.step()
        for weight, momentum in zip(muon_weights, momenta, strict=True):
            _apply_muon_step(weight, momentum, current_rate)
    return network.cpu()


def _select_device() -> torch.device:
    """Return the GPU if PyTorch finds one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _is_large_matrix(weight: Tensor) -> bool:
    """Return whether Muon updates `weight`: as a matrix, it has at least `min_muon_dimension` rows and columns."""
    return weight.ndim > 1 and min(weight.flatten(1).shape) >= PARAMETERS.min_muon_dimension


@torch.no_grad()
def _apply_muon_step(weight: Tensor, momentum: Tensor, learning_rate: float) -> None:
    """Update `momentum`, and move `weight` along the orthogonalized Nesterov momentum at `learning_rate`, in place.

    `torch.optim.Muon` is not used because it computes in bfloat16, which most CPUs lack, and rejects convolutions.
    """
    assert weight.grad is not None
    momentum.lerp_(weight.grad, 1 - PARAMETERS.muon_momentum)
    direction = _orthogonalize_matrix(weight.grad.lerp(momentum, PARAMETERS.muon_momentum).flatten(1))
    # The entries of a semi-orthogonal matrix have an RMS of 1 / √(its larger dimension).
    step_size = PARAMETERS.muon_update_rms * learning_rate * max(direction.shape) ** 0.5
    weight.mul_(1 - learning_rate * PARAMETERS.muon_weight_decay)
    weight.sub_(direction.reshape(weight.shape), alpha=step_size)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Approximate the semi-orthogonal matrix that is nearest to `matrix`, by Newton-Schulz iteration.

    X ← a X + (b G + c G²) X, with G = X Xᵀ, drives all singular values of X towards 1.
    """
    a, b, c = PARAMETERS.newton_schulz_coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]  # its transpose then has the smaller G
    iterate: Tensor = (matrix.T if is_tall else matrix) / (matrix.norm() + EPSILON)
    for _ in range(PARAMETERS.newton_schulz_iteration_count):
        gram = iterate @ iterate.T
        polynomial = gram.addmm(gram, gram, beta=b, alpha=c)  # b G + c G²
        iterate = iterate.addmm(polynomial, iterate, beta=a)
    return iterate.T if is_tall else iterate
