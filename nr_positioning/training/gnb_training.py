"""Fits and validates the part of a site model that belongs to one gNB."""

import math
from dataclasses import MISSING, Field, dataclass, fields, replace
from functools import cached_property

import numpy as np

from nr_positioning.core.errors import FitError
from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.core.se2 import wrap_angle
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.model.coverage import MIN_POSITION_COUNT, CoverageMap
from nr_positioning.estimation.model.model import (
    HEIGHT_LAYER_TOLERANCE_M,
    MAX_SUPPORTED_RANGE_M,
    Architecture,
    GnbModel,
    HeightLayer,
    OnnxNetwork,
    PretrainedModel,
)
from nr_positioning.estimation.model.multipath_map import FingerprintSamples
from nr_positioning.evaluation.metrics import EstimationErrors
from nr_positioning.training.calibration.anchor_fit import fit_anchor_map
from nr_positioning.training.calibration.array_fit import fit_array_calibration, fit_rf_chains
from nr_positioning.training.calibration.monitor_fit import fit_monitor_profile
from nr_positioning.training.calibration.tracking_fit import add_aoa_bias_maps, calibrate_tracking
from nr_positioning.training.calibration.uncertainty_fit import calibrate_uncertainty
from nr_positioning.training.held_out_replay import ScoredFixes
from nr_positioning.training.networks.fine_tuning import train_site_networks
from nr_positioning.training.sequences import MIN_SNAPSHOT_COUNT, TrainingSequence
from nr_positioning.training.validation_split import SplitSequence


@dataclass(frozen=True)
class GnbTrainingParameters:
    """Thresholds of the decisions in the training of one gNB."""

    # A larger change of a chain between two recordings indicates a gNB restart, and a smaller one estimation error.
    restart_phase_rad: float = math.radians(15)  # Assumed.
    restart_delay_s: float = 1.5e-9  # Assumed.
    max_range_margin: float = 1.2  # The model's maximum range over that of the farthest label. Assumed.
    max_error_ratio: float = 1.1  # Of held-out errors after and before training. Assumed: more is not sampling noise.
    accurate_error_ratio: float = 2.5  # Assumed: most angle errors in line of sight are below this many medians.


PARAMETERS = GnbTrainingParameters()


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `train_site_model` that only the training of networks uses."""

    rng: np.random.Generator
    architecture: Architecture
    training_scale: float


@dataclass(frozen=True, eq=False)
class GnbTrainer:
    """Trains one gNB's model from its `splits` and the `pretrained` model, in two passes.

    The first pass leaves out the held-out segments, on which it is validated and its error models are fitted. The
    second pass uses all snapshots, and keeps those error models.
    """

    splits: list[SplitSequence]
    pretrained: PretrainedModel
    options: TrainingOptions

    @property
    def sequences(self) -> list[TrainingSequence]:
        """All labelled snapshots."""
        return [split.sequence for split in self.splits]

    @cached_property
    def training_sequences(self) -> list[TrainingSequence]:
        """The snapshots of each sequence that are not held out."""
        return [split.sequence.select_snapshots(~split.is_held_out) for split in self.splits]

    @cached_property
    def held_out_sequences(self) -> list[TrainingSequence]:
        """The held-out snapshots of each sequence that has any."""
        return [split.sequence.select_snapshots(split.is_held_out) for split in self.splits if split.is_held_out.any()]

    @cached_property
    def initial_model(self) -> PretrainedModel:
        """The pretrained model, with a maximum range that includes all labels."""
        if self.sequences[0].has_only_angles:
            return self.pretrained
        farthest_m = max(float(sequence.true_measurements[:, RANGE_INDEX].max()) for sequence in self.sequences)
        max_range_m = max(self.pretrained.max_range_m, PARAMETERS.max_range_margin * farthest_m)
        return replace(self.pretrained, max_range_m=min(max_range_m, MAX_SUPPORTED_RANGE_M))

    def fit_validation_model(self) -> GnbModel:
        """Run the first pass, and raise `Refusal` if the labels are too few or the result is worse than no training.

        Two site models are compared with `initial_model` on the held-out segments: one with the fine-tuned networks,
        then one with the pretrained networks. The first without a regression is returned. If both regress, the one with
        the lower angle loss is returned, unless it is significantly worse than `initial_model`. The paper's
        architecture exists for comparison, so it is always accepted.
        """
        if sum(map(len, self.sequences)) < MIN_SNAPSHOT_COUNT:
            raise FitError(
                f"fewer than {MIN_SNAPSHOT_COUNT} snapshots have a label: "
                "drive for longer, or close the reference's gaps"
            )
        if not any(_build_coverage(group).std_inflation.any() for group in _group_by_height(self.sequences)):
            raise FitError(
                "the robot stood still, or nearly: drive near and far and from side to side, for some minutes, or "
                f"measure at {MIN_POSITION_COUNT} or more static positions"
            )
        if not self.held_out_sequences:
            raise FitError("each recording has only a few labelled snapshots or positions: record one longer run")

        candidate = _add_anchor_maps(self._fit_model(self.training_sequences))
        before = self._score_single_fixes(self.initial_model)
        regressed_models = []
        for model in (candidate, replace(candidate, networks=self.initial_model.networks)):
            calibrated_model = self.fit_error_models(model)
            after = self._score_single_fixes(calibrated_model)
            if model.architecture is Architecture.PAPER or not describe_regressions(before, after):
                return calibrated_model
            regressed_models.append((calibrated_model, after))

        model, after = min(regressed_models, key=lambda item: item[1].angle_loss_deg.mean())
        if not after.is_significantly_worse_than(before):
            return model
        regressions = describe_regressions(before, after)
        raise FitError(
            f"a site model of {candidate.gnb!r} would be worse than the pretrained model on held-out segments of the "
            f"route: {'; '.join(regressions)}. The rest of the route is too short or too narrow, or its labels are "
            "less accurate than the fixes: drive for longer, near and far and from side to side, or correct the labels"
        )

    def fit_error_models(self, model: GnbModel) -> GnbModel:
        """Return `model` of the first pass, with all values that are fitted to the held-out segments fitted anew."""
        # The fields with a default are those that this method fits, and each fit must start from that default.
        model = GnbModel(**{field.name: getattr(model, field.name) for field in fields(model) if _is_required(field)})
        model = calibrate_uncertainty(model, self.held_out_sequences)
        model = calibrate_tracking(model, self.training_sequences, self.held_out_sequences)
        return replace(model, monitor_profile=fit_monitor_profile(model, self.held_out_sequences))

    def fit_final_model(self, validation_model: GnbModel) -> GnbModel:
        """Run the second pass. Its result has the kinds of maps and of networks that `validation_model` uses."""
        is_fine_tuned = validation_model.networks is not self.initial_model.networks
        model = self._fit_model(self.sequences, None if is_fine_tuned else validation_model.networks)
        if not has_multipath_map(validation_model):
            model = remove_multipath_maps(model)
        elif validation_model.map_weights.anchors > 0:
            model = _add_anchor_maps(model, validation_model)
        model = replace(
            validation_model, networks=model.networks, calibration=model.calibration, height_layers=model.height_layers
        )
        if any(layer.aoa_bias_map for layer in validation_model.height_layers):
            model = add_aoa_bias_maps(model, self.sequences)
        return replace(model, timing=self.sequences[0].recorded_timing)

    def _fit_model(
        self, sequences: list[TrainingSequence], networks: tuple[OnnxNetwork, OnnxNetwork] | None = None
    ) -> GnbModel:
        """Fit the array calibration, the height layers and, unless they are passed, the `networks` to `sequences`."""
        first_sequence = sequences[0]
        options = self.options
        architecture = options.architecture
        calibration = fit_array_calibration(sequences)
        if first_sequence.has_only_angles and first_sequence.recorded_timing is not Timing.UNKNOWN:
            # Angles cannot train or validate the ToA range, so it stays as the pretrained model computes it.
            calibration = replace(calibration, delay_offset_s=first_sequence.template_snapshot.delay_offset_s or 0.0)
            networks = self.initial_model.networks
            architecture = Architecture.ALIGNED
        if networks is None:
            networks = train_site_networks(
                options.rng, self.initial_model, sequences, calibration, architecture, options.training_scale
            )
        return GnbModel(
            gnb=first_sequence.gnb,
            timing=first_sequence.timing,
            radio=first_sequence.radio.to_canonical_order(),
            max_range_m=self.initial_model.max_range_m,
            pretrained_networks=self.initial_model.networks,
            architecture=architecture,
            networks=networks,
            calibration=calibration,
            height_layers=tuple(_build_height_layer(group, calibration) for group in _group_by_height(sequences)),
        )

    def _score_single_fixes(self, model: PretrainedModel | GnbModel) -> ScoredFixes:
        """Return the fixes of `model` in the held-out segments, without the calibration monitor."""
        parts = []
        for split in self.splits:
            held_out = SplitSequence(
                split.sequence.select_snapshots(split.is_held_out), split.segment_index[split.is_held_out]
            )
            parts.append(ScoredFixes.from_fixes(held_out.sequence.compute_fixes(model), held_out, held_out.is_held_out))
        return ScoredFixes.concatenate(parts)


def has_multipath_map(model: GnbModel) -> bool:
    """Return whether any height layer of `model` has a multipath map."""
    return any(layer.fingerprints for layer in model.height_layers)


def remove_multipath_maps(model: GnbModel) -> GnbModel:
    """Return `model` without the multipath map of any height layer."""
    layers = tuple(replace(layer, fingerprints=None, anchor_map=None) for layer in model.height_layers)
    return replace(model, height_layers=layers)


def _add_anchor_maps(model: GnbModel, previous_model: GnbModel | None = None) -> GnbModel:
    """Return `model` with virtual anchors for its fingerprints. Those of `previous_model` save the search."""
    layers = []
    for layer in model.height_layers:
        previous_layer = previous_model.get_height_layer(layer.mounting.ue_z_m) if previous_model else None
        previous_map = previous_layer.anchor_map if previous_layer else None
        anchor_map = None
        if layer.fingerprints:
            anchor_map = fit_anchor_map(layer.fingerprints, model.radio, layer.mounting, previous_map)
        layers.append(replace(layer, anchor_map=anchor_map))
    return replace(model, height_layers=tuple(layers))


def describe_regressions(before: ScoredFixes, after: ScoredFixes) -> list[str]:
    """Return a clause for each way in which `after` is worse than `before` by over `max_error_ratio`.

    An invalid fix has an infinite error, so with over 10% of them the p90 is infinite. That is the right result on a
    route with much NLOS, where the p90 can be finite only if wrong fixes are valid. The fraction of accurate fixes is
    therefore compared in its place, which invalidating wrong fixes does not reduce.
    """
    metrics = [("p50_m", "median position error", " m"), ("angle_p50_deg", "median angle error", "°")]
    if math.isfinite(after.metrics.get("p90_m", math.inf)):
        metrics.append(("p90_m", "p90 position error", " m"))
    regressions = []
    for name, label, unit in metrics:
        if name in after.metrics and after.metrics[name] > PARAMETERS.max_error_ratio * before.metrics[name]:
            error = after.metrics[name]
            error_text = f"{error:.2f}{unit}" if math.isfinite(error) else "infinite (most fixes are invalid)"
            regressions.append(f"its {label} is {error_text}, against {before.metrics[name]:.2f}{unit}")

    limit_deg = PARAMETERS.accurate_error_ratio * before.metrics["angle_p50_deg"]
    fraction_before, fraction_after = (
        np.mean(EstimationErrors.from_estimates(scored.estimates, scored.truth).angle_deg < limit_deg)
        for scored in (before, after)
    )
    if PARAMETERS.max_error_ratio * fraction_after < fraction_before:
        regressions.append(
            f"{fraction_after:.0%} of its fixes are valid and within {limit_deg:.1f}°, against {fraction_before:.0%}"
        )
    return regressions


def convert_to_latest_chains(sequences: list[TrainingSequence]) -> list[TrainingSequence]:
    """Return `sequences`, with the CSI from before a gNB restart converted to the most recent sequence's RF chains.

    A restart changes the chains' phases and delays, whereas a model has one calibration for all its training data.
    """
    if len(sequences) == 1:
        return sequences
    latest_sequence = max(sequences, key=lambda sequence: sequence.stamp_ns.max())
    target = fit_array_calibration([latest_sequence])

    def convert_chains(sequence: TrainingSequence) -> TrainingSequence:
        """Return `sequence` with the target chains, or unchanged if it shows no restart."""
        source = fit_rf_chains(sequence, target)
        phase_change_rad = abs(wrap_angle(source.chain_phase_rad - target.chain_phase_rad)).max()
        chain_delay_change_s = source.chain_delay_s - target.chain_delay_s
        delay_change_s = abs(chain_delay_change_s + source.delay_offset_s - target.delay_offset_s).max()
        has_restarted = phase_change_rad > PARAMETERS.restart_phase_rad or delay_change_s > PARAMETERS.restart_delay_s
        return sequence.apply_chain_calibration(source, target) if has_restarted else sequence

    return [sequence if sequence is latest_sequence else convert_chains(sequence) for sequence in sequences]


def _is_required(field: Field[object]) -> bool:
    """Return whether the dataclass `field` has no default."""
    return field.default is MISSING and field.default_factory is MISSING


def _group_by_height(sequences: list[TrainingSequence]) -> list[list[TrainingSequence]]:
    """Group `sequences` whose antenna heights are within `HEIGHT_LAYER_TOLERANCE_M` of the group's first."""
    groups = []
    while sequences:
        ue_z_m = sequences[0].mounting.ue_z_m
        group = [
            sequence for sequence in sequences if abs(sequence.mounting.ue_z_m - ue_z_m) < HEIGHT_LAYER_TOLERANCE_M
        ]
        sequences = [sequence for sequence in sequences if sequence not in group]
        groups.append(group)
    return groups


def _build_coverage(sequences: list[TrainingSequence]) -> CoverageMap:
    """Return the area that the labels of `sequences` cover."""
    direction_cosine, _, range_m = np.concatenate([sequence.true_measurements for sequence in sequences]).T
    if sequences[0].has_only_angles:
        return CoverageMap.from_angles(np.arcsin(direction_cosine))
    return CoverageMap.from_polar_positions(np.arcsin(direction_cosine), range_m)


def _build_height_layer(sequences: list[TrainingSequence], calibration: ArrayCalibration) -> HeightLayer:
    """Return the layer of `sequences`, which have one antenna height, with their reflections under `calibration`."""
    fingerprints = None
    if not sequences[0].has_only_angles:
        fingerprints = FingerprintSamples.concatenate(
            [sequence.build_fingerprint_samples(calibration) for sequence in sequences]
        )
    return HeightLayer(sequences[0].mounting, _build_coverage(sequences), fingerprints)
