"""Comparison of a site file with the mountings and poses that a site model was trained for."""

import math
from collections.abc import Iterator

from nr_positioning.core.errors import ModelMismatchError
from nr_positioning.core.site import Gnb, Site
from nr_positioning.estimation.model.model import GnbModel, Model
from nr_positioning.estimation.model.origin import GnbOrigin

# Smaller differences are rounding in a site file that was edited by hand. Assumed.
LENGTH_TOLERANCE_M = 0.05
ANGLE_TOLERANCE_RAD = math.radians(0.2)
POSE_TOLERANCE_SIGMA = 2  # Assumed: within this, a new pose is a better measurement of the same mounting.
UPRIGHT_ROWS_PROBLEM = (
    "the array's rows are over 60° from level, so a site model can neither monitor its calibration nor track with it: "
    "exchange the rows and columns in the cell's settings, and change roll_deg by 90 to match"
)


def describe_site_mismatch(model: Model, site: Site, ue_ids: list[str] | None = None) -> str:
    """Return `list_site_differences` of `model`, `site` and `ue_ids` with the remedy, or "" if there are none.

    A stored model can also be of a mounting that `train` rejects, which is described first.
    """
    messages = [
        f"at gNB {name}, {UPRIGHT_ROWS_PROBLEM}. Then run nr-positioning train again"
        for name in _list_upright_gnbs(model)
    ]
    if differences := list_site_differences(model, site, ue_ids):
        messages.append(
            f"the site file does not fit the model: {'; '.join(differences)}. Use the site file that belongs to the "
            "model or, if the site has changed, run nr-positioning update"
        )
    return "; ".join(messages)


def has_gnb_mismatch(model: Model, site: Site) -> bool:
    """Return whether `describe_site_mismatch` finds a problem of a gNB, which can make all poses wrong.

    An antenna height that `model` lacks is no such problem, since that robot's fixes state a larger uncertainty.
    """
    return bool(_list_upright_gnbs(model) or _list_gnb_differences(model, site, POSE_TOLERANCE_SIGMA))


def check_model_change(old_model: Model | None, new_model: Model, site: Site, ue_ids: list[str]) -> None:
    """Raise `ModelMismatchError` if `site` differs from `new_model` for `ue_ids`, in a way that is new to `old_model`.

    A running node keeps its site file, so a model with another gNB pose would rotate or shift every pose in the map.
    """
    old_differences = list_site_differences(old_model, site, ue_ids, pose_tolerance_sigma=0) if old_model else []
    new_differences = list_site_differences(new_model, site, ue_ids, pose_tolerance_sigma=0)
    if differences := [text for text in new_differences if text not in old_differences]:
        raise ModelMismatchError(
            f"this node's site file does not fit that model: {'; '.join(differences)}. Restart the nodes with the "
            "model and its own site file"
        )


def list_site_differences(
    model: Model, site: Site, ue_ids: list[str] | None = None, pose_tolerance_sigma: float = POSE_TOLERANCE_SIGMA
) -> list[str]:
    """Return a clause for each way in which `site` differs from what `model` was trained for, among their common gNBs.

    The antenna heights are those of `ue_ids`, by default of the fleet, or else of the site's only robot. A gNB's pose
    may differ by `pose_tolerance_sigma` of the standard deviations that it had in training.
    """
    differences = _list_gnb_differences(model, site, pose_tolerance_sigma)
    for name, gnb_model in model.gnb_models.items():
        if name in site.gnbs:
            differences += _compare_antenna_heights(gnb_model, site, ue_ids or list(site.fleet) or [""])
    return differences


def _list_upright_gnbs(model: Model) -> list[str]:
    """Return the gNBs of `model` whose arrays have rows that are too far from level to measure a bearing."""
    return [
        name
        for name, gnb_model in model.gnb_models.items()
        if not gnb_model.height_layers[0].mounting.is_bearing_observable
    ]


def _list_gnb_differences(model: Model, site: Site, pose_tolerance_sigma: float) -> list[str]:
    """Return those `list_site_differences` of `model`, `site` and `pose_tolerance_sigma` that concern no robot."""
    differences: list[str] = []
    for name, gnb_model in model.gnb_models.items():
        if name not in site.gnbs:
            continue
        if name in model.origins:
            differences += _compare_with_origin(name, site.gnbs[name], model.origins[name], pose_tolerance_sigma)
        differences += _compare_orientations(gnb_model, site.gnbs[name])
    return differences


def _compare_with_origin(name: str, gnb: Gnb, origin: GnbOrigin, pose_tolerance_sigma: float) -> Iterator[str]:
    """Yield a clause for the height and for the pose of the entry `gnb`, called `name`, if it differs from `origin`.

    `pose_tolerance_sigma` is as in `list_site_differences`.
    """
    if gnb.height_m is not None and origin.height_m is not None:
        height_change_m = gnb.height_m - origin.height_m
        if abs(height_change_m) > LENGTH_TOLERANCE_M:
            yield f"the height_m of {name!r} is {gnb.height_m:g}, and was {origin.height_m:g}"
    if not (gnb.pose_in_map and origin.pose_in_map):
        return
    shift_m = math.dist(gnb.pose_in_map[:2], origin.pose_in_map[:2])
    rotation_rad = abs(math.remainder(gnb.pose_in_map[2] - origin.pose_in_map[2], math.tau))
    max_shift_m = max(LENGTH_TOLERANCE_M, pose_tolerance_sigma * origin.position_std_m)
    max_rotation_rad = max(ANGLE_TOLERANCE_RAD, pose_tolerance_sigma * origin.yaw_std_rad)
    if shift_m > max_shift_m or rotation_rad > max_rotation_rad:
        yield f"the pose_in_map of {name!r} differs by {shift_m:.2f} m and {math.degrees(rotation_rad):.1f}°"


def _compare_orientations(model: GnbModel, gnb: Gnb) -> Iterator[str]:
    """Yield a clause for the tilt and for the roll of the entry `gnb`, if `model` was not trained for it."""
    trained = model.height_layers[0].mounting
    for key, angle_rad, trained_rad in (
        ("tilt", gnb.tilt_rad, trained.tilt_rad),
        ("roll", gnb.roll_rad, trained.roll_rad),
    ):
        if abs(math.remainder(angle_rad - trained_rad, math.tau)) > ANGLE_TOLERANCE_RAD:
            trained_deg = math.degrees(trained_rad)
            yield f"the {key}_deg of {model.gnb!r} is {math.degrees(angle_rad):g}, and was {trained_deg:g}"


def _compare_antenna_heights(model: GnbModel, site: Site, ue_ids: list[str]) -> Iterator[str]:
    """Yield a clause for each antenna height of `ue_ids` in `site` that `model` was not trained for."""
    for ue_id in ue_ids:
        mounting = site.get_mounting(model.gnb, ue_id)
        if mounting and model.get_height_layer(mounting.ue_z_m) is None:
            antenna = f"the antenna of {ue_id!r}" if ue_id else "the robot's antenna"
            yield f"{model.gnb!r} was not trained for {antenna} at {site.get_robot(ue_id).antenna_height_m:g} m"
