"""The default ("aligned") transformer, and the mixture density head that all architectures share.

The latency for one snapshot depends on the number of operations rather than on their size. The tokens of a batch are
therefore the rows of one matrix, on which a linear layer is a single operation.

The layers' attribute names are the keys of the weights in a model file, so they cannot be renamed.
"""

import math

import torch
from torch import Tensor, nn

from nr_positioning.estimation.direct_path.features import COMPONENTS_PER_CANDIDATE
from nr_positioning.estimation.direct_path.tokens import (
    CANDIDATE_TOKEN_COUNT,
    CANDIDATE_TOKEN_SIZE,
    PATH_TOKEN_COUNT,
    PATH_TOKEN_SIZE,
)

# The layer sizes. Assumed, and fixed by the model format.
EMBEDDING_WIDTH = 64
HIDDEN_WIDTH = 96
BLOCK_COUNT = 2
ATTENTION_HEAD_COUNT = 4
HEAD_WIDTH = 32

# The head's outputs for each candidate. Means and standard deviations are in units of `NetworkInputs.output_scale`.
AXIS_COUNT = 3  # u, v, range
WEIGHT_COUNT = COMPONENTS_PER_CANDIDATE + 1  # the last weight is that of NLOS
MOMENT_COUNT = COMPONENTS_PER_CANDIDATE * AXIS_COUNT  # of means, and of standard deviations
MIN_LOG_STD = -5.0  # Assumed
MAX_LOG_STD = 2.5  # Assumed: a larger uncertainty must be expressed as NLOS
NLOS_LOG_DENSITY = -3.6  # Assumed: the uniform density of NLOS on each axis, below the widest component's peak
MIN_WEIGHT = 1e-20  # Assumed: avoids the logarithm of zero.

# The head's initialization. Assumed.
INITIAL_WEIGHT_SCALE = 0.1
INITIAL_LOG_STD_RANGE = (-1, 1.5)  # over which a candidate's components are spread
INITIAL_NLOS_LOGIT = -3


class GatedFeedForward(nn.Module):
    """A SwiGLU layer, W₃ (silu(W₁ x) ⊙ W₂ x). It can multiply its inputs, as powers and phase differences require."""

    def __init__(self, input_width: int, hidden_width: int, output_width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(input_width, hidden_width)  # W₁
        self.value = nn.Linear(input_width, hidden_width)  # W₂
        self.down = nn.Linear(hidden_width, output_width, bias=False)  # W₃

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens`, [..., input width], to [..., output width]."""
        output: Tensor = self.down(nn.functional.silu(self.gate(tokens)) * self.value(tokens))
        return output


class MultiQueryBlock(nn.Module):
    """Multi-query attention softmax(Q Kᵀ / √d) K and a feed-forward layer, each residual, followed by a LayerNorm.

    The candidates give the queries. All heads share the keys, of candidates and paths, which also serve as the values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(EMBEDDING_WIDTH)
        self.softmax = nn.Softmax(-1)
        self.feed = GatedFeedForward(EMBEDDING_WIDTH, HIDDEN_WIDTH, EMBEDDING_WIDTH)  # the feed-forward layer
        self.query = nn.Linear(EMBEDDING_WIDTH, ATTENTION_HEAD_COUNT * HEAD_WIDTH)
        self.key = nn.Linear(EMBEDDING_WIDTH, HEAD_WIDTH)
        self.mix = nn.Linear(ATTENTION_HEAD_COUNT * HEAD_WIDTH, EMBEDDING_WIDTH, bias=False)  # the output projection

    def forward(self, tokens: Tensor, path_keys: Tensor) -> Tensor:
        """Update `tokens`, [batch × candidates, EMBEDDING_WIDTH], using `path_keys`, [batch, paths, HEAD_WIDTH]."""
        query = self.query(tokens).view(-1, CANDIDATE_TOKEN_COUNT * ATTENTION_HEAD_COUNT, HEAD_WIDTH)
        key = torch.cat([self.key(tokens).view(-1, CANDIDATE_TOKEN_COUNT, HEAD_WIDTH), path_keys], 1)
        attended = self.softmax(query @ key.transpose(1, 2) / math.sqrt(HEAD_WIDTH)) @ key
        tokens = tokens + self.mix(attended.view(-1, ATTENTION_HEAD_COUNT * HEAD_WIDTH))
        output: Tensor = self.norm(tokens + self.feed(tokens))
        return output


class AlignedBackbone(nn.Module):
    """The backbone of `Architecture.ALIGNED`, whose tokens are the candidates: paths that may be the direct one.

    Each candidate is embedded, and then attends to all candidates and to all extracted paths.
    """

    def __init__(self) -> None:
        super().__init__()
        # A candidate's embedding is the sum of the outputs of `linear` and `gated`.
        self.linear = nn.Linear(CANDIDATE_TOKEN_SIZE, EMBEDDING_WIDTH)
        self.gated = GatedFeedForward(CANDIDATE_TOKEN_SIZE, HIDDEN_WIDTH, EMBEDDING_WIDTH)
        self.path = nn.Sequential(nn.Linear(PATH_TOKEN_SIZE, HEAD_WIDTH), nn.ReLU())  # embeds a path as a key
        self.blocks = nn.ModuleList(MultiQueryBlock() for _ in range(BLOCK_COUNT))

    def forward(self, features: Tensor) -> Tensor:
        """Map `features`, [batch, candidate features + path features], to [batch × candidates, EMBEDDING_WIDTH]."""
        sizes = [CANDIDATE_TOKEN_COUNT * CANDIDATE_TOKEN_SIZE, PATH_TOKEN_COUNT * PATH_TOKEN_SIZE]
        candidate_features, path_features = features.split(sizes, 1)
        candidate_features = candidate_features.reshape(-1, CANDIDATE_TOKEN_SIZE)
        path_keys = self.path(path_features.reshape(-1, PATH_TOKEN_SIZE)).view(-1, PATH_TOKEN_COUNT, HEAD_WIDTH)
        tokens: Tensor = self.linear(candidate_features) + self.gated(candidate_features)
        for block in self.blocks:
            tokens = block(tokens, path_keys)
        return tokens


class MixtureDensityNetwork(nn.Module):
    """Predicts a Gaussian mixture over the direct path's (u, v, range), and the probability of NLOS.

    `backbone` maps a batch of features to tokens, [batch × `candidate_count`, `token_width`].
    """

    def __init__(self, backbone: nn.Module, token_width: int, candidate_count: int = 1) -> None:
        super().__init__()
        self.candidate_count = candidate_count
        self.body = backbone
        self.logit = nn.Linear(token_width, WEIGHT_COUNT)
        self.mean = nn.Linear(token_width, MOMENT_COUNT)
        self.log_std = nn.Linear(token_width, MOMENT_COUNT)
        with torch.no_grad():
            for layer in (self.logit, self.mean, self.log_std):
                layer.weight *= INITIAL_WEIGHT_SCALE
            initial_log_std = torch.linspace(*INITIAL_LOG_STD_RANGE, COMPONENTS_PER_CANDIDATE)
            self.log_std.bias[:] = initial_log_std.repeat_interleave(AXIS_COUNT)
            self.logit.bias[-1] = INITIAL_NLOS_LOGIT

    def forward(self, features: Tensor) -> Tensor:
        """Map `features`, [batch, features], to a row for each candidate: its weights, means and standard deviations.

        The shape is [batch × candidates, WEIGHT_COUNT + 2 MOMENT_COUNT]. The weights of each snapshot sum to 1.
        """
        tokens = self.body(features)
        weight = self.logit(tokens).view(-1, self.candidate_count * WEIGHT_COUNT).softmax(1)
        mean = self.mean(tokens)
        mean = mean + mean**3  # a fine resolution near zero, and a wide range
        std = self.log_std(tokens).clamp(MIN_LOG_STD, MAX_LOG_STD).exp()
        return torch.cat([weight.view(-1, WEIGHT_COUNT), mean, std], 1)

    def compute_negative_log_likelihood(self, features: Tensor, target: Tensor) -> Tensor:
        """Return -log(Σₖ wₖ N(target; μₖ, σₖ) + w₀ p₀), [batch], for the mixture that `features` give.

        `target` is [batch, candidates, 3], and NaN on an axis that is not measured. w₀ is the weight of NLOS and p₀ its
        uniform density. The Gaussians' factor 1 / √(2π) is left out.
        """
        output = self(features).view(len(target), self.candidate_count, -1)
        weight, mean, std = output.split([WEIGHT_COUNT, MOMENT_COUNT, MOMENT_COUNT], -1)
        mean = mean.unflatten(-1, (COMPONENTS_PER_CANDIDATE, AXIS_COUNT))
        std = std.unflatten(-1, (COMPONENTS_PER_CANDIDATE, AXIS_COUNT))
        is_measured = target[:, :, None].isfinite()
        normalized_error = (target.nan_to_num()[:, :, None] - mean) / std
        axis_cost = std.log() + normalized_error * normalized_error / 2
        component_log_density = -torch.where(is_measured, axis_cost, 0).sum(-1)
        nlos_log_density = NLOS_LOG_DENSITY * is_measured.count_nonzero(-1)
        log_density = torch.cat([component_log_density, nlos_log_density], -1)
        return -torch.logsumexp((weight + MIN_WEIGHT).log() + log_density, (1, 2))
