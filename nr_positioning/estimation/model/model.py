"""The networks and site data of a model. `model_file.py` reads and writes them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, FixErrorModel
from nr_positioning.core.errors import ModelMismatchError
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.model.anchor_map import AnchorMap
from nr_positioning.estimation.model.aoa_bias_map import AoaBiasMap
from nr_positioning.estimation.model.coverage import CoverageMap
from nr_positioning.estimation.model.monitor_profile import ArrayChange, MonitorProfile
from nr_positioning.estimation.model.multipath_map import (
    DEFAULT_MAP_WEIGHTS,
    FingerprintSamples,
    MapWeights,
    MultipathMap,
)
from nr_positioning.estimation.model.origin import GnbOrigin

NETWORK_FORMAT_VERSION = 2  # the version of the inputs and outputs of newly trained networks
DEFAULT_MAX_RANGE_M = 60.0  # the working range of a pretrained model, and the range of its simulation. Assumed.
MAX_SUPPORTED_RANGE_M = 100.0  # Derived: the extent of the coverage map and of the networks' range features.
HEIGHT_LAYER_TOLERANCE_M = 0.25  # antenna heights that differ by less belong to the same layer. Assumed.
DELAY_OFFSET_TOLERANCE_S = 3e-9  # between the site file's delay offset and the learned offset. Assumed.
MODEL_ID_LENGTH = 12  # hexadecimal digits. Assumed, and fixed by the model ids in stored bags.


class Architecture(StrEnum):
    """The design of a network. `direct_path/features.py` defines the inputs of each."""

    ALIGNED = "aligned"  # reads tokens of the extracted paths, and corrects the candidates for the direct path
    PAPER = "paper"  # reads patches of raw I/Q, and predicts the direction and range directly


@dataclass(frozen=True, eq=False)
class OnnxNetwork:
    """The trained network of one angular region."""

    onnx_graph: bytes  # serialized, for inference
    weights: dict[str, FloatArray]  # the same parameters by PyTorch name, for further training


@dataclass(frozen=True)
class StdScales:
    """The factors on the standard deviations of a site's networks that make them consistent on held-out data."""

    u: float = 1.0
    v: float = 1.0
    range: float = 1.0


@dataclass(frozen=True)
class FirstPathStatistics:
    """The effect of a site's unresolved reflections on the first path, which the calibration monitor must tolerate."""

    residual_power: float = 0.0  # the median fraction of its power in the antennas' magnitude residuals
    power_fraction: float = 0.0  # its median fraction of the total power
    u_error: float = 0.0  # a bound on most absolute errors: a multiple of their median
    range_error_m: float = 0.0  # likewise


@dataclass(frozen=True)
class Format1Limits:
    """For site networks of format 1, which have no NLOS output and estimate the range from reflections themselves.

    The defaults have no effect.
    """

    max_u_std: float = math.inf  # a larger value is unlike the accurate fixes of the training run, and is invalid
    max_range_std_m: float = math.inf  # likewise
    range_std_floor_m: float = 0.0  # added in quadrature to the standard deviation of a range without ToA


@dataclass(frozen=True)
class FrameUncertainty:
    """The standard deviations of the map frame in which training labelled the positions."""

    rotation_std_rad: float = 0.0  # of its rotation, if no ground truth determined that
    scale_std: float = 0.0  # of its relative scale, if neither ground truth nor ToA determined that
    distortion_std: float = 0.0  # of the remaining non-rigid position error, as a fraction of the range


@dataclass(frozen=True, eq=False)
class HeightLayer:
    """The training data of one UE antenna height. The reflections, notably the ground's, depend on that height."""

    mounting: Mounting
    coverage: CoverageMap
    fingerprints: FingerprintSamples | None  # None in models of format 1
    anchor_map: AnchorMap | None = None  # fitted to `fingerprints`; None in formats 1 and 2, or if they show no anchor
    aoa_bias_map: AoaBiasMap | None = None  # None in formats 1 and 2, or if it does not predict held-out errors


@dataclass(frozen=True, eq=False)
class PretrainedModel:
    """Networks that were trained on simulation only, and the limits within which they apply."""

    radio: Radio | None  # None if they support any radio
    networks: tuple[OnnxNetwork, OnnxNetwork]  # for small and large angles
    max_range_m: float = DEFAULT_MAX_RANGE_M
    network_format_version: int = NETWORK_FORMAT_VERSION

    def check_radio(self, radio: Radio) -> None:
        """Raise `Refusal` if the model was trained for a specific radio and `radio` differs from it."""
        differences = self.radio.describe_differences(radio) if self.radio else []
        if differences:
            raise ModelMismatchError(
                f"the model was trained for another radio; the CSI has {'; '.join(differences)}. "
                "Use the default model, or make one for this radio with nr-positioning train"
            )

    def check_delay_period(self, period_s: float, timing: Timing) -> None:
        """Raise `Refusal` if delays that repeat every `period_s` make ranges with `timing` ambiguous.

        A UE beyond the unambiguous range would be reported at a shorter range. Networks of format 1 are not checked.
        """
        period_m = period_s * SPEED_OF_LIGHT_M_PER_S / timing.path_length_factor
        if period_m < self.max_range_m and timing is not Timing.UNKNOWN and self.network_format_version > 1:
            tone_spacing_mhz = 1e-6 / period_s
            raise ModelMismatchError(
                f"with a tone spacing of {tone_spacing_mhz:.2f} MHz, ranges repeat every {period_m:.0f} m, but the "
                f"model's maximum range is {self.max_range_m:.0f} m. Use a smaller tone spacing or unknown timing. If "
                f"no UE is further than {period_m:.0f} m, you can instead make a model with nr-positioning pretrain "
                "and ",
                Setting.MAX_RANGE_M.with_value(int(period_m)),
            )


@dataclass(frozen=True, eq=False)
class GnbModel:
    """What `train` learned about one gNB at one site."""

    gnb: str
    timing: Timing
    radio: Radio
    max_range_m: float
    pretrained_networks: tuple[OnnxNetwork, OnnxNetwork]  # used outside the covered area
    architecture: Architecture  # of `networks`
    networks: tuple[OnnxNetwork, OnnxNetwork]  # for small and large angles, fine-tuned for the covered area
    calibration: ArrayCalibration
    height_layers: tuple[HeightLayer, ...]
    std_scales: StdScales = StdScales()
    first_path: FirstPathStatistics = FirstPathStatistics()
    frame_uncertainty: FrameUncertainty = FrameUncertainty()
    format_1_limits: Format1Limits = Format1Limits()
    map_weights: MapWeights = DEFAULT_MAP_WEIGHTS
    network_format_version: int = NETWORK_FORMAT_VERSION  # of both pairs of networks
    monitor_profile: MonitorProfile = field(default_factory=MonitorProfile)  # the default in formats 1 and 2
    error_model: FixErrorModel = DEFAULT_ERROR_MODEL  # for the tracker
    map_tempering: float = 1.0  # the tracker's exponent of the maps' weighted likelihood; may be zero

    @property
    def has_tracking_fit(self) -> bool:
        """Whether `error_model` and `map_tempering` differ from the defaults, which formats 1 and 2 have."""
        return self.error_model != DEFAULT_ERROR_MODEL or self.map_tempering != 1

    @cached_property
    def pretrained(self) -> PretrainedModel:
        """The pretrained networks, limited to this gNB's radio and maximum range."""
        return PretrainedModel(self.radio, self.pretrained_networks, self.max_range_m, self.network_format_version)

    @cached_property
    def multipath_maps(self) -> dict[HeightLayer, MultipathMap]:
        """The multipath map of each height layer that has fingerprints. The first access builds them."""
        return {
            layer: MultipathMap(layer.fingerprints, self.radio, layer.mounting, layer.anchor_map, self.map_weights)
            for layer in self.height_layers
            if layer.fingerprints
        }

    def get_height_layer(self, ue_z_m: float) -> HeightLayer | None:
        """Return the layer nearest to `ue_z_m`, or None if none is within tolerance. NaN selects the first layer."""
        nearest = self.height_layers[0]
        for layer in self.height_layers[1:]:  # several times faster than `min`, and each fix calls this
            if abs(layer.mounting.ue_z_m - ue_z_m) < abs(nearest.mounting.ue_z_m - ue_z_m):
                nearest = layer
        return None if abs(nearest.mounting.ue_z_m - ue_z_m) >= HEIGHT_LAYER_TOLERANCE_M else nearest

    def get_multipath_map(self, ue_z_m: float) -> MultipathMap | None:
        """Return the multipath map for the antenna height `ue_z_m`, or None if it is NaN or has no map."""
        layer = None if math.isnan(ue_z_m) else self.get_height_layer(ue_z_m)
        return self.multipath_maps.get(layer) if layer else None

    def get_aoa_bias_map(self, ue_z_m: float) -> AoaBiasMap | None:
        """Return the AoA bias map for the antenna height `ue_z_m`, or None if that has none."""
        layer = self.get_height_layer(ue_z_m)
        return layer.aoa_bias_map if layer else None

    def check_radio(self, radio: Radio) -> None:
        """Raise `Refusal` if `radio` differs from the one that this model was trained for."""
        self.pretrained.check_radio(radio)

    def check_delay_period(self, period_s: float, timing: Timing) -> None:
        """Raise `Refusal` if delays that repeat every `period_s` make ranges with `timing` ambiguous."""
        self.pretrained.check_delay_period(period_s, timing)

    def check_timing(self, snapshot: Snapshot) -> None:
        """Raise `Refusal` if the timing mode or the delay offset of `snapshot` contradicts this model."""
        if snapshot.timing != self.timing:
            raise ModelMismatchError(_describe_source_mismatch([self], snapshot))
        if snapshot.timing is Timing.UNKNOWN or snapshot.delay_offset_s is None:
            return
        if abs(snapshot.delay_offset_s - self.calibration.delay_offset_s) > DELAY_OFFSET_TOLERANCE_S:
            raise ModelMismatchError(
                f"the site file gives a delay offset of {snapshot.delay_offset_s * 1e9:.1f} ns, but the site model "
                f"learned {self.calibration.delay_offset_s * 1e9:.1f} ns. Remove it from the site file, and if the "
                "offset has changed, run nr-positioning calibrate"
            )


@dataclass(frozen=True, eq=False)
class Model:
    """The contents of a model file. With `gnb_models` it is a site model, which supports only those gNBs."""

    pretrained: PretrainedModel  # in a site model, that of its first gNB
    gnb_models: dict[str, GnbModel] = field(default_factory=dict)  # by gNB name
    origins: dict[str, GnbOrigin] = field(default_factory=dict)  # likewise; none in files of formats 1 and 2
    excluded_gnbs: tuple[str, ...] = ()  # that training has rejected, and whose fixes are invalid

    @classmethod
    def from_gnb_models(cls, gnb_models: Iterable[GnbModel], excluded_gnbs: Iterable[str] = ()) -> Model:
        """Return the site model of `gnb_models`, of which there must be at least one, and the other `excluded_gnbs`."""
        models_by_gnb = {gnb_model.gnb: gnb_model for gnb_model in gnb_models}
        untrained_gnbs = tuple(gnb for gnb in excluded_gnbs if gnb not in models_by_gnb)
        return cls(next(iter(models_by_gnb.values())).pretrained, models_by_gnb, excluded_gnbs=untrained_gnbs)

    @cached_property
    def id(self) -> str:
        """A hash of everything that affects a fix. Saving and loading the model does not change it."""
        values = list(_iterate_pretrained_values(self.pretrained))
        for gnb_model in self.gnb_models.values():
            values += _iterate_gnb_values(gnb_model)
        values += self.excluded_gnbs
        return _hash_bytes(b"".join(_hash_value(value) for value in values))

    def matches_id(self, model_id: str) -> bool:
        """Return whether a fix with `model_id` is from this model, also if an earlier release has computed it."""
        return model_id in (self.id, self._legacy_id)

    def get_gnb_model(self, snapshot: Snapshot) -> GnbModel:
        """Return the model of the gNB of `snapshot`. Raise `Refusal` if this site model was not trained for it."""
        gnb_model = self.gnb_models.get(snapshot.gnb)
        if gnb_model is None:
            raise ModelMismatchError(_describe_source_mismatch(self.gnb_models.values(), snapshot))
        return gnb_model

    @cached_property
    def _legacy_id(self) -> str:
        """The id in the bags of earlier releases, which covers only the networks and the RF chain phases."""
        if not self.gnb_models:
            return _hash_bytes(_join_graphs(self.pretrained.networks))
        first_content, *further_contents = (
            _join_graphs(gnb_model.networks) + gnb_model.calibration.chain_phase_rad.tobytes()
            for gnb_model in self.gnb_models.values()
        )
        return _hash_bytes(first_content + "".join(map(_hash_bytes, further_contents)).encode())


def _describe_source_mismatch(gnb_models: Iterable[GnbModel], snapshot: Snapshot) -> str:
    """Return the error message for a `snapshot` whose gNB or timing matches none of `gnb_models`."""
    sources = " and ".join(f"gNB {gnb_model.gnb!r} with {gnb_model.timing} timing" for gnb_model in gnb_models)
    return (
        f"the site model was trained for {sources}, but the CSI is from gNB {snapshot.gnb!r} with {snapshot.timing} "
        "timing. Use that gNB's model, or make one with nr-positioning train"
    )


# Bags store model ids, so the values below and their order are a format: append a new value only if a model has it.
def _iterate_pretrained_values(model: PretrainedModel) -> Iterator[ArrayLike]:
    """Yield the values of `model` that affect a fix."""
    yield from (network.onnx_graph for network in model.networks)
    yield (model.max_range_m, model.network_format_version)
    if model.radio:
        yield model.radio.frequency_hz
        yield model.radio.antenna_position_m


def _iterate_gnb_values(model: GnbModel) -> Iterator[ArrayLike]:
    """Yield the values of `model` that affect a fix."""
    yield from (model.gnb, model.timing.value, model.architecture.value)
    yield from _iterate_pretrained_values(model.pretrained)
    yield from (network.onnx_graph for network in model.networks)

    calibration = model.calibration
    yield from (calibration.chain_phase_rad, calibration.chain_delay_s, calibration.delay_offset_s)
    yield from (calibration.azimuth_gain_error, calibration.elevation_gain_error, calibration.phase_slope_rad)
    for layer in model.height_layers:
        yield (layer.mounting.ue_z_m, layer.mounting.tilt_rad, layer.mounting.roll_rad)
        yield layer.coverage.std_inflation
        if layer.fingerprints:
            yield from (layer.fingerprints.position_m, layer.fingerprints.reflections)
        if anchor_map := layer.anchor_map:
            yield from (anchor_map.anchors, anchor_map.detection_rate, anchor_map.clutter_intensity, anchor_map.grid)
        if layer.aoa_bias_map:
            yield from (layer.aoa_bias_map.origin_m, layer.aoa_bias_map.bias_u)

    first_path = model.first_path
    frame = model.frame_uncertainty
    limits = model.format_1_limits
    yield (model.std_scales.u, model.std_scales.v, model.std_scales.range)
    yield (first_path.residual_power, first_path.power_fraction, first_path.u_error, first_path.range_error_m)
    yield (frame.rotation_std_rad, frame.scale_std, frame.distortion_std)
    yield (limits.max_u_std, limits.max_range_std_m, limits.range_std_floor_m)
    if model.map_weights != DEFAULT_MAP_WEIGHTS:
        yield model.map_weights
    profile = model.monitor_profile
    if profile.is_fitted:
        yield (*profile.chain_limits, profile.coherence_floor, profile.u_step_weight, profile.range_step_weight)
        yield profile.max_coherent_distance_m
        yield [(*profile.get_weights(change), profile.is_detectable(change)) for change in ArrayChange]
    if model.has_tracking_fit:
        yield (*model.error_model.to_array(), model.map_tempering)


def _hash_value(value: ArrayLike) -> bytes:
    """Return the SHA-256 digest of `value`. That of numbers does not depend on their data type."""
    if isinstance(value, str):
        value = value.encode()
    return hashlib.sha256(value if isinstance(value, bytes) else np.asarray(value, "<c16").tobytes()).digest()


def _hash_bytes(content: bytes) -> str:
    """Return the first `MODEL_ID_LENGTH` hexadecimal digits of the SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:MODEL_ID_LENGTH]


def _join_graphs(networks: Iterable[OnnxNetwork]) -> bytes:
    return b"".join(network.onnx_graph for network in networks)
