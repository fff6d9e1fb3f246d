"""The multipath map with which the monitor compares a snapshot, also at an antenna height that was not trained."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from nr_positioning.core.mounting import RANGE_INDEX, Mounting
from nr_positioning.estimation.model.model import HEIGHT_LAYER_TOLERANCE_M, GnbModel
from nr_positioning.estimation.model.multipath_map import (
    REFLECTION_EXCESS_LENGTH,
    REFLECTION_U,
    FingerprintSamples,
    MultipathMap,
)

_converted_maps: WeakKeyDictionary[GnbModel, dict[float, MultipathMap]] = WeakKeyDictionary()  # by `Mounting.ue_z_m`


def select_multipath_map(model: GnbModel, mounting: Mounting | None) -> MultipathMap | None:
    """Return the map of `model` for a UE with `mounting`, or None if u determines no bearing or there is no map.

    At an untrained height, the nearest map is converted on first use, to a multiple of `HEIGHT_LAYER_TOLERANCE_M`.
    """
    if not (mounting and mounting.is_bearing_observable and model.multipath_maps):
        return None
    if trained_map := model.get_multipath_map(mounting.ue_z_m):
        return trained_map
    ue_z_m = round(mounting.ue_z_m / HEIGHT_LAYER_TOLERANCE_M) * HEIGHT_LAYER_TOLERANCE_M
    maps_by_height = _converted_maps.setdefault(model, {})
    if ue_z_m not in maps_by_height:
        layer = min(model.multipath_maps, key=lambda layer: abs(layer.mounting.ue_z_m - ue_z_m))
        assert layer.fingerprints
        fingerprints = convert_fingerprints(layer.fingerprints, layer.mounting, ue_z_m)
        maps_by_height[ue_z_m] = MultipathMap(fingerprints, model.radio, replace(layer.mounting, ue_z_m=ue_z_m))
    return maps_by_height[ue_z_m]


def convert_fingerprints(fingerprints: FingerprintSamples, mounting: Mounting, ue_z_m: float) -> FingerprintSamples:
    """Return `fingerprints`, which were measured with `mounting`, as predicted for an antenna at the height `ue_z_m`.

    A vertical wall's image of the antenna moves only vertically, from z to z'. With the vertical component a of the
    array's y axis, a reflection's path length L and its u become

        L' = √(L² - z² + z'²),    u' = (u L + a (z' - z)) / L'
    """
    reflections = fingerprints.reflections.copy()
    direct_length_m = mounting.predict_measurement(fingerprints.position_m)[:, RANGE_INDEX, None]
    length_m = direct_length_m + reflections[..., REFLECTION_EXCESS_LENGTH].clip(0)
    square_change_m2 = ue_z_m**2 - mounting.ue_z_m**2
    new_length_m = np.sqrt(length_m**2 + square_change_m2)
    lateral_m = reflections[..., REFLECTION_U] * length_m + mounting.y_axis[2] * (ue_z_m - mounting.ue_z_m)
    reflections[..., REFLECTION_U] = (lateral_m / new_length_m).clip(-1, 1)
    reflections[..., REFLECTION_EXCESS_LENGTH] = new_length_m - np.sqrt(direct_length_m**2 + square_change_m2)
    return replace(fingerprints, reflections=reflections)
