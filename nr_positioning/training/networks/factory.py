"""Builds an untrained network of either architecture."""

from nr_positioning.estimation.direct_path.tokens import CANDIDATE_TOKEN_COUNT
from nr_positioning.estimation.model.model import Architecture
from nr_positioning.training.networks.paper_transformer import PAPER_OUTPUT_WIDTH, PaperBackbone
from nr_positioning.training.networks.transformer import EMBEDDING_WIDTH, AlignedBackbone, MixtureDensityNetwork


def build_network(architecture: Architecture, feature_count: int = 0) -> MixtureDensityNetwork:
    """Return a randomly initialized network of `architecture`. Only the paper's needs its input's `feature_count`."""
    if architecture is Architecture.PAPER:
        return MixtureDensityNetwork(PaperBackbone(feature_count), PAPER_OUTPUT_WIDTH)
    return MixtureDensityNetwork(AlignedBackbone(), EMBEDDING_WIDTH, CANDIDATE_TOKEN_COUNT)
