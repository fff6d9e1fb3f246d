"""Read and write the model file: a compressed NumPy archive whose entry `header` is JSON.

The string literals in this module define the file format. Each maps explicitly to a field, so that renaming a field
does not change the format. `test/released` holds files of each format. The entries of format 2 are:

    header                          format_version, experts_format, reach_m, site (null without a site model), others
    radio/*                         absent if the model supports any radio
    general<r>.onnx, general<r>/*   the pretrained network of angular region r: ONNX graph, and weights by PyTorch name
    site<r>.onnx, site<r>/*         the fine-tuned network of angular region r
    calibration/*                   the array model, and the uncertainty of the map frame
    coverage<h>/*, survey<h>/*      of the antenna height with index h in the header's site.mountings
    other<g>/*                      all of the above for each further gNB g

A key that is read with a default value is optional: early files of format 2 lack it. Format 3 adds values that
training fits, each of which is written only if the model has it:

    origins                         JSON by gNB name: its training runs, and its height and pose in the site file
    excluded_gnbs                   a JSON list of the gNBs that training has rejected
    site.monitor in the header      the calibration monitor's limits and evidence weights
    anchors<h>/*                    the virtual anchors of the antenna height h, their detection rates, and the clutter
    aoa_bias<h>/*                   the grid of the AoA's bias at the antenna height h, and its origin
    site.map_weight in the header   the weight of the multipath map's table; site.anchor_weight is that of its anchors
    site.tracking in the header     the tracker's error model, and its tempering of the multipath map
"""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.error_model import FixErrorModel
from nr_positioning.core.errors import ModelFileError, OutputError, Refusal
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.model.anchor_map import AnchorGrid, AnchorMap
from nr_positioning.estimation.model.aoa_bias_map import AoaBiasMap
from nr_positioning.estimation.model.coverage import CoverageMap
from nr_positioning.estimation.model.model import (
    Architecture,
    FirstPathStatistics,
    Format1Limits,
    FrameUncertainty,
    GnbModel,
    HeightLayer,
    Model,
    OnnxNetwork,
    PretrainedModel,
    StdScales,
)
from nr_positioning.estimation.model.monitor_profile import ArrayChange, ChainLimits, EvidenceWeights, MonitorProfile
from nr_positioning.estimation.model.multipath_map import DEFAULT_MAP_WEIGHTS, FingerprintSamples, MapWeights
from nr_positioning.estimation.model.origin import GnbOrigin

FORMAT_VERSION = 3
DEFAULT_MODEL_PATH = Path(__file__).with_name("default.model")
MAX_UNCOMPRESSED_BYTES = 256 * 2**20  # Assumed: limits the memory that a file can allocate; one gNB needs under 10 MB.
FORMAT_1_MAX_RANGE_M = 30.0  # Specified by format 1: all its networks were pretrained on a simulation to this range.

_CORRUPT_FILE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    MemoryError,
    RuntimeError,
)

type Entries = Mapping[str, Any]  # arrays and scalars by archive key


def save_model(model: Model, path: Path) -> None:
    """Write `model` to `path` atomically, so that an interruption leaves the previous file intact."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **_encode_model(model))


def load_model(path: str | Path | None = None) -> Model:
    """Read the model at `path`, of any released format, or the default model if `path` is None or empty."""
    path = Path(path or DEFAULT_MODEL_PATH).expanduser()
    if not path.is_file():
        raise ModelFileError(
            f"there is no model file at {path}: make one with nr-positioning train or pretrain", path=path
        )
    try:
        entries = _read_archive(path)
        header = json.loads(entries["header"])
        if header["format_version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"{path} is from a newer release (model format {header['format_version']}, "
                f"and this one reads up to {FORMAT_VERSION}): upgrade nr_positioning",
                path=path,
            )
        if header["format_version"] == 1:
            entries = _migrate_format_1(entries)
        return _decode_model(entries)
    except _CORRUPT_FILE_ERRORS as error:
        raise ModelFileError(
            f"{path} is corrupt, cut short or no model ({error}): copy or train it again", path=path
        ) from error


def check_model_path(path: Path) -> None:
    """Raise `OutputError` if `path` is not writable or holds a file other than a model. Create its parent directory."""
    if path.exists():
        try:
            load_model(path)
        except Refusal:
            raise OutputError(
                f"{path} exists and is no model of this release, so it is not replaced: choose another ",
                Setting.OUTPUT_PATH,
                path=path,
            ) from None
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise OutputError(f"{path.parent} is not writable: choose another ", Setting.OUTPUT_PATH, path=path)


def _read_archive(path: Path) -> Entries:
    """Read all entries of the archive at `path`, with 0-dimensional arrays as scalars."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        assert archive.zip
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise ModelFileError(f"{path} is no model: it unpacks to over {MAX_UNCOMPRESSED_BYTES >> 20} MB", path=path)
        return {key: np.asarray(value)[()] for key, value in archive.items()}


def _add_prefix(entries: Entries, prefix: str) -> dict[str, Any]:
    """Return `entries` with `prefix` before each key."""
    return {prefix + key: value for key, value in entries.items()}


def _select_prefix(entries: Entries, prefix: str) -> dict[str, Any]:
    """Return those of `entries` whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def _encode_model(model: Model) -> dict[str, Any]:
    """Return all archive entries of `model`. Those of its first gNB have no prefix."""
    if not model.gnb_models:
        return _encode_pretrained(model.pretrained)
    first_model, *further_models = model.gnb_models.values()
    entries = _encode_gnb_model(first_model, further_gnb_count=len(further_models))
    for gnb_index, gnb_model in enumerate(further_models):
        entries |= _add_prefix(_encode_gnb_model(gnb_model), f"other{gnb_index}/")
    if model.excluded_gnbs:
        entries["excluded_gnbs"] = json.dumps(model.excluded_gnbs)
    if model.origins:
        entries["origins"] = json.dumps({gnb: origin.encode_json() for gnb, origin in model.origins.items()})
    return entries


def _decode_model(entries: Entries) -> Model:
    """Build a model from the format 2 `entries` that `_encode_model` returns."""
    header = json.loads(entries["header"])
    if not header["site"]:
        return Model(_decode_pretrained(entries))
    further_entries = [_select_prefix(entries, f"other{gnb_index}/") for gnb_index in range(header.get("others", 0))]
    model = Model.from_gnb_models(map(_decode_gnb_model, [entries, *further_entries]))
    stored_origins = dict(json.loads(entries.get("origins", "{}")))
    return Model(
        model.pretrained,
        model.gnb_models,
        {gnb: GnbOrigin.decode_json(stored) for gnb, stored in stored_origins.items()},
        tuple(map(str, json.loads(entries.get("excluded_gnbs", "[]")))),
    )


def _encode_pretrained(
    pretrained: PretrainedModel, site_header: Mapping[str, Any] | None = None, further_gnb_count: int = 0
) -> dict[str, Any]:
    """Return the entries of `pretrained`, with a header that also holds `site_header` and `further_gnb_count`."""
    header = {
        "format_version": FORMAT_VERSION,
        "experts_format": pretrained.network_format_version,
        "reach_m": pretrained.max_range_m,
        "site": site_header,
        "others": further_gnb_count,
    }
    entries = {"header": json.dumps(header)} | _encode_networks(pretrained.networks, "general")
    if pretrained.radio:
        entries |= _encode_radio(pretrained.radio)
    return entries


def _decode_pretrained(entries: Entries) -> PretrainedModel:
    """Build the pretrained model from the header, the radio and the pretrained networks in `entries`."""
    header = json.loads(entries["header"])
    return PretrainedModel(
        radio=_decode_radio(entries) if _select_prefix(entries, "radio/") else None,
        networks=_decode_networks(entries, "general"),
        max_range_m=header["reach_m"],
        network_format_version=header["experts_format"],
    )


def _encode_radio(radio: Radio) -> dict[str, Any]:
    return {"radio/frequency_hz": radio.frequency_hz, "radio/antenna_position_m": radio.antenna_position_m}


def _decode_radio(entries: Entries) -> Radio:
    return Radio(frequency_hz=entries["radio/frequency_hz"], antenna_position_m=entries["radio/antenna_position_m"])


def _encode_networks(networks: tuple[OnnxNetwork, OnnxNetwork], prefix: str) -> dict[str, Any]:
    """Return the ONNX graph and the weights of each of `networks`, under `prefix` and its region's index."""
    entries: dict[str, Any] = {}
    for region_index, network in enumerate(networks):
        entries[f"{prefix}{region_index}.onnx"] = np.frombuffer(network.onnx_graph, np.uint8)
        entries |= _add_prefix(network.weights, f"{prefix}{region_index}/")
    return entries


def _decode_networks(entries: Entries, prefix: str) -> tuple[OnnxNetwork, OnnxNetwork]:
    """Return the small-angle and the large-angle network that `entries` holds under `prefix`."""

    def decode_network(key: str) -> OnnxNetwork:
        return OnnxNetwork(onnx_graph=entries[f"{key}.onnx"].tobytes(), weights=_select_prefix(entries, f"{key}/"))

    return decode_network(f"{prefix}0"), decode_network(f"{prefix}1")


def _encode_gnb_model(model: GnbModel, further_gnb_count: int = 0) -> dict[str, Any]:
    """Return the entries of `model`. Its header states that `further_gnb_count` gNBs follow in the archive."""
    site_header: dict[str, Any] = {
        "gnb": model.gnb,
        "timing": model.timing.value,
        "architecture": model.architecture.value,
        "mountings": [_encode_mounting(layer.mounting) for layer in model.height_layers],
        "trust": _encode_statistics(model.std_scales, model.first_path, model.format_1_limits),
    }
    if model.monitor_profile.is_fitted:
        site_header["monitor"] = _encode_monitor_profile(model.monitor_profile)
    if model.map_weights != DEFAULT_MAP_WEIGHTS:
        site_header |= {"map_weight": model.map_weights.table, "anchor_weight": model.map_weights.anchors}
    if model.has_tracking_fit:
        site_header["tracking"] = _encode_tracking_fit(model.error_model, model.map_tempering)
    entries = _encode_pretrained(model.pretrained, site_header, further_gnb_count)
    entries |= _encode_networks(model.networks, "site")
    entries |= _encode_calibration(model.calibration) | _encode_frame_uncertainty(model.frame_uncertainty)
    for height_index, layer in enumerate(model.height_layers):
        entries |= _encode_layer(layer, height_index)
    return entries


def _decode_gnb_model(entries: Entries) -> GnbModel:
    """Build one gNB's model from its `entries`, whose keys have no `other<g>/` prefix."""
    site_header = json.loads(entries["header"])["site"]
    pretrained = _decode_pretrained(entries)
    mountings = map(_decode_mounting, site_header["mountings"])
    std_scales, first_path, format_1_limits = _decode_statistics(site_header["trust"])
    error_model, map_tempering = _decode_tracking_fit(site_header.get("tracking"))
    return GnbModel(
        gnb=site_header["gnb"],
        timing=Timing(site_header["timing"]),
        radio=_decode_radio(entries),
        max_range_m=pretrained.max_range_m,
        pretrained_networks=pretrained.networks,
        architecture=Architecture(site_header["architecture"]),
        networks=_decode_networks(entries, "site"),
        calibration=_decode_calibration(entries),
        height_layers=tuple(
            _decode_layer(entries, height_index, mounting) for height_index, mounting in enumerate(mountings)
        ),
        std_scales=std_scales,
        first_path=first_path,
        frame_uncertainty=_decode_frame_uncertainty(entries),
        format_1_limits=format_1_limits,
        map_weights=MapWeights(
            table=float(site_header.get("map_weight", DEFAULT_MAP_WEIGHTS.table)),
            anchors=float(site_header.get("anchor_weight", DEFAULT_MAP_WEIGHTS.anchors)),
        ),
        monitor_profile=_decode_monitor_profile(site_header.get("monitor")),
        error_model=error_model,
        map_tempering=map_tempering,
        network_format_version=pretrained.network_format_version,
    )


def _encode_mounting(mounting: Mounting) -> list[float]:
    return [mounting.ue_z_m, mounting.tilt_rad, mounting.roll_rad]


def _decode_mounting(stored: list[float]) -> Mounting:
    """Build a mounting from the `stored` list of `_encode_mounting`."""
    ue_z_m, tilt_rad, roll_rad = stored
    return Mounting(ue_z_m=ue_z_m, tilt_rad=tilt_rad, roll_rad=roll_rad)


def _encode_layer(layer: HeightLayer, height_index: int) -> dict[str, Any]:
    """Return the fingerprint samples and the maps of `layer` as the entries of `height_index`."""
    entries = {f"coverage{height_index}/widening": layer.coverage.std_inflation}
    if layer.fingerprints:
        entries[f"survey{height_index}/position_m"] = layer.fingerprints.position_m
        entries[f"survey{height_index}/echoes"] = layer.fingerprints.reflections
    if layer.anchor_map:
        entries |= _add_prefix(_encode_anchor_map(layer.anchor_map), f"anchors{height_index}/")
    if layer.aoa_bias_map:
        entries[f"aoa_bias{height_index}/origin_m"] = layer.aoa_bias_map.origin_m
        entries[f"aoa_bias{height_index}/u"] = layer.aoa_bias_map.bias_u
    return entries


def _decode_layer(entries: Entries, height_index: int, mounting: Mounting) -> HeightLayer:
    """Build the layer of `height_index` and `mounting` from `entries`. Format 1 has no fingerprint samples."""
    stored = _select_prefix(entries, f"survey{height_index}/")
    stored_bias = _select_prefix(entries, f"aoa_bias{height_index}/")
    return HeightLayer(
        mounting=mounting,
        coverage=CoverageMap(std_inflation=entries[f"coverage{height_index}/widening"]),
        fingerprints=FingerprintSamples(position_m=stored["position_m"], reflections=stored["echoes"])
        if stored
        else None,
        anchor_map=_decode_anchor_map(_select_prefix(entries, f"anchors{height_index}/")),
        aoa_bias_map=AoaBiasMap(origin_m=stored_bias["origin_m"], bias_u=stored_bias["u"]) if stored_bias else None,
    )


def _encode_anchor_map(anchor_map: AnchorMap) -> dict[str, Any]:
    """Return the fields of `anchor_map` by archive key. Its grid is an array, in the order of its fields."""
    return {
        "parameters": anchor_map.anchors,
        "rate": anchor_map.detection_rate,
        "clutter": anchor_map.clutter_intensity,
        "grid": np.array(anchor_map.grid),
    }


def _decode_anchor_map(stored: Entries) -> AnchorMap | None:
    """Build the map from the `stored` entries of `_encode_anchor_map`, or return None if there are none."""
    if not stored:
        return None
    return AnchorMap(
        anchors=stored["parameters"],
        detection_rate=stored["rate"],
        clutter_intensity=stored["clutter"],
        grid=AnchorGrid(*stored["grid"].tolist()),
    )


def _encode_calibration(calibration: ArrayCalibration) -> dict[str, Any]:
    """Return the fields of `calibration` by archive key."""
    return {
        "calibration/chain_phase_rad": calibration.chain_phase_rad,
        "calibration/chain_delay_s": calibration.chain_delay_s,
        "calibration/ripple": calibration.azimuth_gain_error,
        "calibration/elevation_ripple": calibration.elevation_gain_error,
        "calibration/slope_rad": calibration.phase_slope_rad,
        "calibration/delay_offset_s": calibration.delay_offset_s,
    }


def _decode_calibration(entries: Entries) -> ArrayCalibration:
    """Build the array calibration from the `entries` that `_encode_calibration` returns."""
    return ArrayCalibration(
        chain_phase_rad=entries["calibration/chain_phase_rad"],
        chain_delay_s=entries["calibration/chain_delay_s"],
        azimuth_gain_error=entries["calibration/ripple"],
        elevation_gain_error=entries["calibration/elevation_ripple"],
        phase_slope_rad=entries["calibration/slope_rad"],
        delay_offset_s=float(entries["calibration/delay_offset_s"]),
    )


def _encode_frame_uncertainty(frame: FrameUncertainty) -> dict[str, float]:
    """Return the fields of `frame` by archive key."""
    return {
        "calibration/rotation_std_rad": frame.rotation_std_rad,
        "calibration/scale_std": frame.scale_std,
        "calibration/bend_std": frame.distortion_std,
    }


def _decode_frame_uncertainty(entries: Entries) -> FrameUncertainty:
    """Build the frame's uncertainty from `entries`. An absent scale or distortion std is zero."""
    return FrameUncertainty(
        rotation_std_rad=float(entries["calibration/rotation_std_rad"]),
        scale_std=float(entries.get("calibration/scale_std", 0.0)),
        distortion_std=float(entries.get("calibration/bend_std", 0.0)),
    )


def _encode_statistics(scales: StdScales, first_path: FirstPathStatistics, limits: Format1Limits) -> dict[str, float]:
    """Return the fields of `scales`, `first_path` and `limits` as one section of the site header."""
    return {
        "sine_scale": scales.u,
        "elevation_scale": scales.v,
        "range_scale": scales.range,
        "clutter": first_path.residual_power,
        "first_power": first_path.power_fraction,
        "first_sine_error": first_path.u_error,
        "first_range_error_m": first_path.range_error_m,
        "max_sine_std": limits.max_u_std,
        "max_range_std_m": limits.max_range_std_m,
        "range_floor_m": limits.range_std_floor_m,
    }


def _decode_statistics(stored: Mapping[str, float]) -> tuple[StdScales, FirstPathStatistics, Format1Limits]:
    """Split the header section `stored` into the three records. An absent first path statistic is zero."""
    return (
        StdScales(u=stored["sine_scale"], v=stored["elevation_scale"], range=stored["range_scale"]),
        FirstPathStatistics(
            residual_power=stored.get("clutter", 0.0),
            power_fraction=stored.get("first_power", 0.0),
            u_error=stored.get("first_sine_error", 0.0),
            range_error_m=stored.get("first_range_error_m", 0.0),
        ),
        Format1Limits(
            max_u_std=stored["max_sine_std"],
            max_range_std_m=stored["max_range_std_m"],
            range_std_floor_m=stored["range_floor_m"],
        ),
    )


def _encode_monitor_profile(profile: MonitorProfile) -> dict[str, Any]:
    """Return `profile` as one section of the site header. Its records are lists, in the order of their fields."""
    return {
        "chain_limits": list(profile.chain_limits),
        "weights": {change.value: list(weights) for change, weights in profile.weights.items()},
        "undetectable": sorted(change.value for change in profile.undetectable_changes),
        "coherence_floor": profile.coherence_floor,
        "max_coherent_distance_m": profile.max_coherent_distance_m,
        "step_weights": [profile.u_step_weight, profile.range_step_weight],
    }


def _decode_monitor_profile(stored: Mapping[str, Any] | None) -> MonitorProfile:
    """Build the profile from the header section `stored`, or return the default if the file has no such section."""
    if stored is None:
        return MonitorProfile()
    u_step_weight, range_step_weight = stored.get("step_weights", (1.0, 1.0))
    return MonitorProfile(
        chain_limits=ChainLimits(*stored["chain_limits"]),
        weights={ArrayChange(change): EvidenceWeights(*weights) for change, weights in stored["weights"].items()},
        undetectable_changes=frozenset(map(ArrayChange, stored.get("undetectable", ()))),
        coherence_floor=stored["coherence_floor"],
        max_coherent_distance_m=stored.get("max_coherent_distance_m", 0.0),
        u_step_weight=u_step_weight,
        range_step_weight=range_step_weight,
    )


def _encode_tracking_fit(error_model: FixErrorModel, map_tempering: float) -> dict[str, Any]:
    return {"error_model": error_model.to_array().tolist(), "map_tempering": map_tempering}


def _decode_tracking_fit(stored: Mapping[str, Any] | None) -> tuple[FixErrorModel, float]:
    """Return the two values in the header section `stored`, or their defaults if the file has no such section."""
    if stored is None:
        return GnbModel.error_model, GnbModel.map_tempering
    return FixErrorModel.from_array(np.array(stored["error_model"])), float(stored["map_tempering"])


def _migrate_format_1(entries: Entries) -> Entries:
    """Convert the `entries` of format 1 to format 2. The networks stay unchanged, with `experts_format` 1.

    Format 1 has one gNB, a level linear array without RF chain delays, one antenna height and no multipath samples.
    Its site header is flat. Each key that it lacks gets its neutral value.
    """
    site_header = json.loads(entries["header"])["site"]
    migrated = {key.replace("coverage/", "coverage0/"): value for key, value in entries.items()}
    if site_header:
        ideal_calibration = ArrayCalibration.create_ideal(_decode_radio(entries))
        migrated = _encode_calibration(ideal_calibration) | _encode_frame_uncertainty(FrameUncertainty()) | migrated
        site_header = {
            "gnb": site_header["gnb"],
            "timing": site_header["timing"],
            "architecture": site_header["architecture"],
            "mountings": [[site_header["ue_z_m"], 0.0, 0.0]],
            "trust": {
                key: site_header.get(key, default)
                for key, default in _encode_statistics(StdScales(), FirstPathStatistics(), Format1Limits()).items()
            },
        }
    migrated["header"] = json.dumps({"experts_format": 1, "reach_m": FORMAT_1_MAX_RANGE_M, "site": site_header})
    return migrated
