"""Updates a site model from one new run, without its old recordings and without moving its frame.

The run is labelled from its odometry, as for `train`. For each gNB that the model has, the old multipath map then
aligns the labels with the old frame. A gNB with the same hardware gets the run's reflections where the robot drove. A
replaced gNB is trained again. A new gNB is trained too, and gets its pose from its offset to an aligned gNB.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.errors import ConfigurationError, ModelMismatchError, RecordingError, Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses, compute_relative_pose
from nr_positioning.core.site import Gnb, Site
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.model.coverage import CoverageMap
from nr_positioning.estimation.model.model import GnbModel, HeightLayer, Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MultipathMap
from nr_positioning.estimation.model.site_check import list_site_differences
from nr_positioning.localization.smoother.trajectory_smoother import SmoothingResult
from nr_positioning.training.calibration.anchor_fit import extend_anchor_map
from nr_positioning.training.calibration.array_fit import fit_array_calibration, fit_rf_chains
from nr_positioning.training.frame_alignment import FrameAlignment, align_with_multipath_map
from nr_positioning.training.labelling.label_assignment import assign_labels
from nr_positioning.training.labelling.label_validation import has_clock_offset
from nr_positioning.training.sequences import MIN_SNAPSHOT_COUNT, TrainingSequence, read_training_sequences
from nr_positioning.training.site_training import train_site_model

# The distance within which new samples can contradict an old one. Derived: about the radius of the multipath map's
# kernel, which is three cells of at least 0.3 m.
REPLACEMENT_RADIUS_M = 1.0


@dataclass(frozen=True, eq=False)
class UpdateResult:
    """The outcome of `update_site_model`."""

    model: Model
    site: Site  # with the poses of the new and the replaced gNBs
    recordings: list[Recording]  # those that were used
    summary_lines: list[str]  # for the user


def update_site_model(
    recordings: Sequence[Recording], model: Model, replaced_gnbs: Collection[str], seed: int, training_scale: float
) -> UpdateResult:
    """Update `model` with `recordings`, which are one run with one entry for each gNB that received it.

    `replaced_gnbs` have new hardware on the old mounting. `seed` and `training_scale` are as in `train_site_model`.
    Raise `Refusal` if the run cannot be tied to the model's frame.
    """
    site = recordings[0].site
    retained_models = {name: gnb_model for name, gnb_model in model.gnb_models.items() if name not in replaced_gnbs}
    recordings = [
        recording
        for recording in recordings
        if recording.gnb not in retained_models or recording.snapshot_count >= MIN_SNAPSHOT_COUNT
    ]
    _check_inputs(recordings, model, replaced_gnbs)
    sequences, smoothing_results = _label_run(recordings, retained_models)
    alignments = {
        name: _align_sequence(sequence, model.gnb_models[name], smoothing_results[name].distortion_std)
        for name, sequence in sequences.items()
        if name in model.gnb_models
    }
    best_gnb = max(alignments, key=lambda name: len(sequences[name]))

    gnb_models = dict(model.gnb_models)
    gnbs = dict(site.gnbs)
    lines = []
    for name, sequence in sequences.items():
        anchor = name if name in alignments else best_gnb
        alignment = alignments[anchor]
        if name in retained_models:
            aligned_sequence = replace(sequence, position_m=alignment.transform_positions(_get_labels(sequence)))
            gnb_models[name] = _merge_sequence(aligned_sequence, retained_models[name])
            action = f"its multipath map has {len(sequence)} new samples"
        else:
            gnb_models[name] = _train_gnb(sequence, alignment, model.gnb_models[anchor], seed, training_scale)
            gnbs[name] = _compute_gnb_pose(
                site.get_gnb(name), smoothing_results[name], site.get_gnb(anchor), smoothing_results[anchor], alignment
            )
            action = "it was trained, and its pose was fitted"
        lines.append(
            f"gNB {name}: {action}. The run was tied to the frame of gNB {anchor} within "
            f"±{math.degrees(alignment.rotation_std_rad):.1f}° and ±{alignment.scale_std:.1%} of scale."
        )
    updated_model = replace(Model.from_gnb_models(gnb_models.values(), model.excluded_gnbs), origins=model.origins)
    if differences := list_site_differences(updated_model, site, [recordings[0].ue_id]):
        lines.append(f"Check that this is the model's site file: {'; '.join(differences)}.")
    if other_heights := [text for text in list_site_differences(updated_model, site) if text not in differences]:
        lines.append(f"Update the model again with a run of each robot that is named here: {'; '.join(other_heights)}.")
    return UpdateResult(updated_model, replace(site, gnbs=gnbs), recordings, lines)


def _check_inputs(recordings: Sequence[Recording], model: Model, replaced_gnbs: Collection[str]) -> None:
    """Raise `Refusal` unless `recordings` can update `model`, in which `replaced_gnbs` have new hardware."""
    known_names = [recording.gnb for recording in recordings if recording.gnb in model.gnb_models]
    if not (model.gnb_models and all(model.gnb_models[name].multipath_maps for name in known_names)):
        raise ModelMismatchError("only a site model with a multipath map can be updated: run nr-positioning train")
    if not known_names:
        raise RecordingError(
            f"the run has too little CSI from the model's gNBs ({', '.join(model.gnb_models)}), which tie it to the "
            "model's frame: drive through their area too"
        )
    for name in replaced_gnbs:
        if name not in known_names:
            raise ConfigurationError(f"gNB {name!r} cannot be replaced: it must be in both the model and the run")
    if recordings[0].odometry is None:
        raise RecordingError("an update needs odometry, and the run has none")
    if replaced_gnbs or len(known_names) < len(recordings):
        for name in known_names:
            if recordings[0].site.get_gnb(name).pose_in_map is None:
                raise ConfigurationError(f"a new or replaced gNB needs the pose_in_map of {name!r} in the site file")


def _label_run(
    recordings: Sequence[Recording], retained_models: dict[str, GnbModel]
) -> tuple[dict[str, TrainingSequence], dict[str, SmoothingResult]]:
    """Label `recordings` jointly from odometry alone, and return the sequence and the smoother's result by gNB.

    Raise `Refusal` if a gNB of `retained_models` has another radio or timing than its model.
    """
    pretrained = load_model().pretrained
    sequences = []
    for recording in recordings:
        gnbs = {name: replace(gnb, pose_in_map=None, position_in_map=None) for name, gnb in recording.site.gnbs.items()}
        site = replace(recording.site, gnbs=gnbs)
        (sequence,) = read_training_sequences(
            [replace(recording, site=site, reference=None, position_m=None, angle_rad=None)], pretrained
        )
        sequences.append(sequence)
        if gnb_model := retained_models.get(recording.gnb):
            _check_same_radio(sequence, gnb_model)
    labels = assign_labels(sequences, pretrained)
    smoothing_results = {smoothed.sequence.gnb: smoothed.result for smoothed in labels.smoothing_results}
    return {sequence.gnb: sequence for sequence in labels.sequences}, smoothing_results


def _check_same_radio(sequence: TrainingSequence, model: GnbModel) -> None:
    """Raise `ModelMismatchError` unless `model` supports the radio and the timing of `sequence`."""
    try:
        model.check_radio(sequence.radio)
        model.check_timing(sequence.template_snapshot)
    except Refusal as error:
        raise ModelMismatchError(
            error.message, f". If gNB {model.gnb!r} has a new radio, name it as replaced", gnb=model.gnb
        ) from None


def _get_labels(sequence: TrainingSequence) -> FloatArray:
    """Return the labels of `sequence`, [snapshots, 2], which must have them."""
    assert sequence.position_m is not None
    return sequence.position_m


def _get_nearest_layer(sequence: TrainingSequence, model: GnbModel) -> HeightLayer:
    """Return the layer of `model` whose antenna height is nearest to that of `sequence`."""
    return min(model.height_layers, key=lambda layer: abs(layer.mounting.ue_z_m - sequence.mounting.ue_z_m))


def _align_sequence(sequence: TrainingSequence, model: GnbModel, distortion_std: float) -> FrameAlignment:
    """Align the labels of `sequence` with the multipath map of `model` for the nearest antenna height.

    `distortion_std` is that of those labels. The result's stds include it, and the distortion of the model's labels.
    """
    samples = sequence.build_fingerprint_samples(fit_array_calibration([sequence]))
    alignment = align_with_multipath_map(samples, model.multipath_maps[_get_nearest_layer(sequence, model)], model.gnb)
    return alignment.add_distortion(math.hypot(distortion_std, model.frame_uncertainty.distortion_std))


def find_contradicted_samples(
    old_samples: FingerprintSamples, new_samples: FingerprintSamples, old_map: MultipathMap
) -> BoolArray:
    """Return the mask of those `old_samples` that `new_samples` contradict. `old_map` is that of `old_samples`.

    An old sample is contradicted if the new ones within `REPLACEMENT_RADIUS_M` fit `old_map` worse than clutter: the
    sum of their log-likelihood ratios is negative. The others stay, so a short run does not thin out an unchanged area.
    """
    position_m = new_samples.position_m.astype(float)
    log_ratio = old_map.compute_table_log_likelihood(new_samples.reflections.astype(float), position_m[:, None])[:, 0]
    tree = KDTree(position_m, balanced_tree=False)
    neighbour_indices = tree.query_ball_point(old_samples.position_m, REPLACEMENT_RADIUS_M)
    return np.array([np.nansum(log_ratio[indices]) < 0 for indices in neighbour_indices])


def _merge_sequence(sequence: TrainingSequence, model: GnbModel) -> GnbModel:
    """Return `model` with the reflections of `sequence`, whose labels are in its frame, in its multipath map.

    They replace the old samples that they contradict, and the AoA bias map is cleared there. A new antenna height gets
    a layer, which is covered only where the networks were trained. The RF chains are fitted first, since the gNB can
    have restarted.
    """
    samples = sequence.build_fingerprint_samples(fit_rf_chains(sequence, model.calibration))
    layer = _get_nearest_layer(sequence, model)
    assert layer.fingerprints is not None
    if model.get_height_layer(sequence.mounting.ue_z_m):
        is_contradicted = find_contradicted_samples(layer.fingerprints, samples, model.multipath_maps[layer])
        merged_samples = FingerprintSamples.concatenate([layer.fingerprints[~is_contradicted], samples])
        merged_layer = _replace_fingerprints(layer, merged_samples, model.radio)
        if layer.aoa_bias_map:
            changed_position_m = layer.fingerprints.position_m[is_contradicted]
            bias_map = layer.aoa_bias_map.clear_area(changed_position_m, REPLACEMENT_RADIUS_M)
            merged_layer = replace(merged_layer, aoa_bias_map=bias_map)
        return replace(model, height_layers=tuple(merged_layer if old is layer else old for old in model.height_layers))

    direction_cosine, _, range_m = sequence.true_measurements.T
    std_inflation = CoverageMap.from_polar_positions(np.arcsin(direction_cosine), range_m).std_inflation
    is_angle_trained = layer.coverage.std_inflation.any(axis=1, keepdims=True)
    coverage = CoverageMap(np.where(is_angle_trained, std_inflation, np.float32(0)))
    new_layer = _replace_fingerprints(
        replace(layer, mounting=sequence.mounting, coverage=coverage, aoa_bias_map=None), samples, model.radio
    )
    return replace(model, height_layers=(*model.height_layers, new_layer))


def _replace_fingerprints(layer: HeightLayer, samples: FingerprintSamples, radio: Radio) -> HeightLayer:
    """Return `layer` with `samples` of `radio`, and with its virtual anchors fitted again to those and extended."""
    anchor_map = extend_anchor_map(samples, radio, layer.mounting, layer.anchor_map) if layer.anchor_map else None
    return replace(layer, fingerprints=samples, anchor_map=anchor_map)


def _train_gnb(
    sequence: TrainingSequence, alignment: FrameAlignment, anchor: GnbModel, seed: int, training_scale: float
) -> GnbModel:
    """Train the gNB of `sequence` with `seed` and `training_scale`, on its labels at the scale of `alignment`.

    Its frame's scale is then that of the model `anchor`, whose uncertainty it inherits. If it replaces that model, its
    labels take the shift too.
    """
    recording = sequence.recording
    label_alignment = FrameAlignment(
        scale=alignment.scale, shift_m=alignment.shift_m if sequence.gnb == anchor.gnb else 0.0
    )
    aligned_labels_m = label_alignment.transform_positions(_get_labels(sequence))
    labels = Trajectory(sequence.stamp_ns, np.c_[aligned_labels_m, np.zeros(len(sequence))])
    position_m = labels.interpolate_pose(recording.stamp_ns)
    position_m[:, 2] = sequence.mounting.ue_z_m
    result = train_site_model(
        [replace(recording, position_m=position_m)], load_model(), seed=seed, training_scale=training_scale
    )
    frame = anchor.frame_uncertainty
    frame = replace(frame, scale_std=math.hypot(frame.scale_std, alignment.scale_std))
    return replace(result.model.gnb_models[sequence.gnb], frame_uncertainty=frame)


def _compute_gnb_pose(
    gnb: Gnb, result: SmoothingResult, anchor: Gnb, anchor_result: SmoothingResult, alignment: FrameAlignment
) -> Gnb:
    """Return `gnb` with its pose in the map, from that of `anchor`, which is itself if it was replaced.

    `result` and `anchor_result` have both poses in the run's frame, and `alignment` ties the anchor's to its old one.
    """
    offset = compute_relative_pose(np.array(anchor_result.gnb_pose), np.array(result.gnb_pose))
    # The shift moves the route and the other gNBs, whereas a replaced gNB stays on its bracket.
    aligned_position_m = np.zeros(2) if result is anchor_result else alignment.transform_positions(offset[:2])
    aligned_offset = np.r_[aligned_position_m, offset[2] + alignment.rotation_rad]
    x_m, y_m, yaw_rad = compose_poses(np.array(anchor.pose_in_map), aligned_offset).tolist()
    yaw_std_rad = math.hypot(anchor.yaw_std_rad, alignment.rotation_std_rad)
    # The yaw's error acts across the offset and the scale's along it, so the larger one bounds the std of both axes.
    offset_std_m = math.hypot(*offset[:2]) * max(yaw_std_rad, alignment.scale_std)
    if has_clock_offset(result.clock_offset_s, result.clock_offset_std_s):
        gnb = replace(gnb, clock_offset_s=round(gnb.clock_offset_s + result.clock_offset_s, 3))
    return replace(
        gnb,
        pose_in_map=(x_m, y_m, math.remainder(yaw_rad, math.tau)),
        position_in_map=None,
        position_std_m=math.hypot(anchor.position_std_m, offset_std_m),
        yaw_std_rad=yaw_std_rad,
    )
