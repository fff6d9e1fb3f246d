"""The layout of the network inputs, and its agreement with the front end, whose constants the kernels repeat."""

import numpy as np
import pytest
from plane_waves import RADIO, create_snapshot

from nr_positioning.core import mounting
from nr_positioning.estimation.direct_path import features, tokens
from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import SubbandExtractor
from nr_positioning.estimation.model.model import Architecture

POSITION_M = np.array([6.0, 2.0, -1.5])
RANGE_M = 6.5
SNAPSHOT = create_snapshot(POSITION_M)


@pytest.fixture(scope="module")
def multipath_estimator():
    return MultipathEstimator(SubbandExtractor(RADIO))


@pytest.fixture(scope="module")
def subbands(multipath_estimator):
    return multipath_estimator.front_end.compute_subbands([SNAPSHOT.csi])


@pytest.fixture(scope="module")
def paths(multipath_estimator, subbands):
    return multipath_estimator.estimate_paths(subbands)


@pytest.mark.parametrize("name", ["U_INDEX", "V_INDEX", "RANGE_INDEX"])
@pytest.mark.parametrize("module", [features, tokens])
def test_kernel_axis_index_matches_core(module, name):
    assert getattr(module, name) == getattr(mounting, name)


def test_kernel_constants_match_front_end_output(paths):
    assert paths.power.shape[1] == tokens.PATH_TOKEN_COUNT
    assert paths.local_cir_taps.shape[1:3] == (tokens.CANDIDATE_TOKEN_COUNT, tokens.LOCAL_TAP_COUNT)
    assert abs(paths.pulse_shape[0]).argmax() == tokens.PEAK_TAP_INDEX


def test_first_candidate_describes_single_path(multipath_estimator, subbands, paths):
    extractor = features.FeatureExtractor(multipath_estimator)
    metadata = SnapshotMetadata.from_snapshots([SNAPSHOT])

    inputs = extractor.extract_features(Architecture.ALIGNED, subbands, paths, metadata, is_calibrated=False)

    candidate = tokens.CandidateFeatures(*inputs.features[0, : tokens.ANGLE_SPLINE_START])
    assert candidate.u == pytest.approx(POSITION_M[1] / RANGE_M, abs=0.005)
    assert candidate.log_range == pytest.approx(np.log(RANGE_M) / 2.3 - 1, abs=0.01)
    assert candidate.expected_elevation_sine == pytest.approx(2 * POSITION_M[2] / RANGE_M, abs=0.01)
    assert (candidate.has_toa_range, candidate.is_calibrated, candidate.has_mounting) == (1, -1, 1)
