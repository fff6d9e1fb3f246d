"""Records in a site model what it was trained on, for `inspect` and for the comparison with a site file."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from nr_positioning import __version__
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import transform_points
from nr_positioning.core.site import Site
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.training.labelling.gnb_placement import Placement
from nr_positioning.training.sequences import MIN_SNAPSHOT_COUNT

POINT_DECIMAL_COUNT = 2  # of the stored reflection points, in metres. Assumed: they are only drawn.


def add_origins(model: Model, recordings: Sequence[Recording], paths: Sequence[Path], site: Site | None) -> Model:
    """Return `model` with an origin for each of its gNBs that has any of `recordings`, which were read from `paths`.

    `site` is the site file that training fitted, or None for that of the recordings. An existing origin is continued.
    The time is that of the CSI, so that the same input gives the same file.
    """
    origins = dict(model.origins)
    for name in model.gnb_models:
        gnb_recordings = [recording for recording in recordings if recording.gnb == name]
        if not gnb_recordings:
            continue
        latest = max(gnb_recordings, key=lambda recording: recording.stamp_ns[-1])
        history = origins[name].history if name in origins else ()
        sentence = (
            f"{'updated' if history else 'trained'} by nr-positioning {__version__} on "
            f"{', '.join(path.resolve().name for path in paths)}: "
            f"{sum(recording.snapshot_count for recording in gnb_recordings)} snapshots, "
            f"until {datetime.fromtimestamp(latest.stamp_ns[-1] / 1e9, UTC):%Y-%m-%d %H:%M} UTC"
        )
        origin = GnbOrigin.from_configuration((site or latest.site).get_gnb(name), (*history, sentence))
        other_names = model.gnb_models.keys() - {name}
        if origin.pose_in_map == latest.site.get_gnb(name).pose_in_map:  # the measurement uses the recordings' site
            origin = replace(origin, relative_yaw_std_rad=measure_relative_yaw_error(latest, recordings, other_names))
        origins[name] = origin
    return replace(model, origins=origins)


def add_registration(model: Model, placement: Placement) -> Model:
    """Return `model` with the measured pose and the reflection points of each gNB whose pose `placement` has fitted."""
    origins = dict(model.origins)
    for name in origins.keys() & placement.fitted_gnbs.keys():
        points_m = placement.reflection_points_m.get(name, np.zeros(0, complex))
        points_m = points_m[np.isfinite(points_m)].round(POINT_DECIMAL_COUNT)
        origins[name] = replace(
            origins[name],
            measured_pose_in_map=placement.measured_gnbs[name].pose_in_map,
            reflection_points_m=tuple((point_m.real, point_m.imag) for point_m in points_m.tolist()),
        )
    return replace(model, origins=origins)


def measure_relative_yaw_error(
    recording: Recording, recordings: Sequence[Recording], other_gnbs: Collection[str]
) -> float | None:
    """Return the largest disagreement in radians of the gNB of `recording` with any of `other_gnbs`, in the map.

    Each gNB's true positions are in its own frame, so simultaneous ones coincide in the map only if the gNBs' poses are
    consistent. The disagreement is the RMS distance between them, over the RMS distance of the UE from the gNB. Return
    None unless `recordings` have such positions of the same UE for each of `other_gnbs`.
    """
    route = _transform_truth_to_map(recording)
    if route is None or recording.position_m is None:
        return None
    squared_range_m2 = (recording.position_m[:, :2] ** 2).sum(1)
    errors_rad: dict[str, float] = {}
    for other in recordings:
        other_route = _transform_truth_to_map(other)
        if other_route is None or other.gnb not in other_gnbs or other.ue_id != recording.ue_id:
            continue
        squared_error_m2 = ((other_route.interpolate_pose(recording.stamp_ns) - route.pose)[:, :2] ** 2).sum(1)
        is_shared = np.isfinite(squared_error_m2)
        if np.count_nonzero(is_shared) >= MIN_SNAPSHOT_COUNT:
            errors_rad[other.gnb] = math.sqrt(squared_error_m2[is_shared].sum() / squared_range_m2[is_shared].sum())
    return max(errors_rad.values(), default=None) if len(errors_rad) == len(other_gnbs) else None


def _transform_truth_to_map(recording: Recording) -> Trajectory | None:
    """Return the true positions of `recording` in the map, with zero yaw; None without them or the gNB's pose."""
    gnb_pose = recording.site.get_gnb(recording.gnb).pose_in_map
    if recording.position_m is None or gnb_pose is None:
        return None
    position_m = transform_points(np.array(gnb_pose), recording.position_m[:, :2])
    return Trajectory(recording.stamp_ns, np.c_[position_m, np.zeros(len(position_m))])
