"""The last step of the pipeline: create each fix, with its error budget and the reason why it is invalid."""

import math

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.error_budget import ErrorBudget, RangeOrigin
from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL
from nr_positioning.core.fix import Fix, Multipath, Reason
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.direct_path.mixture import DirectPathMixture
from nr_positioning.estimation.fix_assessment import (
    FixAssessment,
    FixUncertainty,
    ModelLimits,
    ValidityCode,
    assess_fix,
)
from nr_positioning.estimation.frontend.subbands import REASON_BY_ERROR_CODE
from nr_positioning.estimation.integrity.change_filter_bank import CalibrationStd
from nr_positioning.estimation.integrity.confidence import assess_calibration
from nr_positioning.estimation.integrity.monitor import CalibrationStatus
from nr_positioning.estimation.model.model import Format1Limits, FrameUncertainty, GnbModel
from nr_positioning.estimation.position_posterior import PositionSamples

_REASON_BY_VALIDITY_CODE = tuple(None if code is ValidityCode.NONE else Reason[code.name] for code in ValidityCode)


class FixValidator:
    """Creates the fixes of the model `model_id`, which are valid within `sector_half_width_rad` and `max_range_m`.

    A site's `gnb_model` adds the uncertainty of its frame, its error model and the limits of its format.
    """

    def __init__(
        self, sector_half_width_rad: float, max_range_m: float, model_id: str, gnb_model: GnbModel | None = None
    ) -> None:
        frame = gnb_model.frame_uncertainty if gnb_model else FrameUncertainty()
        format_1_limits = gnb_model.format_1_limits if gnb_model else Format1Limits()
        limits = ModelLimits(
            sector_half_width_rad=sector_half_width_rad,
            max_range_m=max_range_m,
            frame_rotation_std_rad=frame.rotation_std_rad,
            frame_relative_range_std=math.hypot(frame.scale_std, frame.distortion_std),
            max_u_std=format_1_limits.max_u_std,
            max_range_std_m=format_1_limits.max_range_std_m,
            range_std_floor_m=format_1_limits.range_std_floor_m,
        )
        self._limit_fields = tuple(map(float, limits))  # an integer would compile the kernel again
        self._frame_rotation_std_rad = frame.rotation_std_rad
        self._error_model = gnb_model.error_model if gnb_model else DEFAULT_ERROR_MODEL
        self._model_id = model_id

    def create_fixes(
        self,
        snapshots: list[Snapshot],
        mixture: DirectPathMixture,
        posterior: PositionSamples,
        has_toa_range: BoolArray,
        snr_db: FloatArray,
        status: CalibrationStatus,
        reflections: FloatArray,
    ) -> list[Fix]:
        """Return a fix for each of `snapshots` from its `posterior`, which was sampled from `mixture`.

        `has_toa_range` and `snr_db` are [snapshots], and `reflections` is [snapshots, reflections, 3]. A reason in the
        calibration monitor's `status` takes precedence over those of `assess_fix`.
        """
        posterior_fields = (posterior.start_index, posterior.samples, posterior.weight, posterior.feasible_weight)
        mixture_fields = (mixture.weight, mixture.mean, mixture.std)
        fixes = []
        for index, snapshot in enumerate(snapshots):
            has_toa = has_toa_range.item(index)
            is_site_trained = mixture.is_site_trained[index]
            monitor_reason = status.reasons[index]
            calibration_std = status.calibration_stds[index]
            ue_z_m = float(snapshot.mounting.ue_z_m) if snapshot.mounting else math.nan
            context_fields = (
                ue_z_m,
                has_toa,
                is_site_trained,
                float(calibration_std.u),
                float(calibration_std.range_m),
            )
            assessment = assess_fix(index, posterior_fields, mixture_fields, context_fields, self._limit_fields)
            uncertainty = assessment.uncertainty
            range_origin = _select_range_origin(snapshot, assessment, has_toa, is_site_trained)
            multipath = None
            if monitor_reason is None or monitor_reason is Reason.ARRAY_MISMATCH:  # the calibration itself is valid
                multipath = Multipath(
                    assessment.direction_cosine_v,
                    assessment.direction_cosine_v_std,
                    reflections[index],
                    status.coherent_intervals[index],
                )

            fix = Fix(
                stamp_ns=snapshot.stamp_ns,
                ue_id=snapshot.ue_id,
                gnb=snapshot.gnb,
                reason=monitor_reason or _REASON_BY_VALIDITY_CODE[assessment.validity_code],
                position_m=assessment.position_m,
                covariance_m2=assessment.covariance_m2,
                angle_rad=assessment.angle_rad,
                angle_std_rad=uncertainty.angle_std_rad,
                rotation_std_rad=uncertainty.rotation_std_rad,
                range_m=assessment.range_m,
                range_std_m=uncertainty.range_std_m,
                bearing_only=range_origin is RangeOrigin.NONE,
                site_trained=is_site_trained,
                region=mixture.region[index],
                snr_db=snr_db.item(index),
                model_id=self._model_id,
                paths=multipath,
                error_budget=self._create_budget(uncertainty, calibration_std, range_origin),
            )
            fixes.append(fix)
        return fixes

    def _create_budget(
        self, uncertainty: FixUncertainty, calibration_std: CalibrationStd, range_origin: RangeOrigin
    ) -> ErrorBudget:
        """Return the error budget of a fix with `uncertainty`, which includes `calibration_std`, and `range_origin`."""
        calibration_std_rad = calibration_std.u / uncertainty.calibration_cosine
        confidence, correctable_std_rad = assess_calibration(
            calibration_std_rad, calibration_std.correctable_u / uncertainty.calibration_cosine
        )
        return ErrorBudget(
            range_origin=range_origin,
            noise_u_std=uncertainty.noise_u_std,
            noise_range_std_m=uncertainty.noise_range_std_m,
            error_model=self._error_model,
            frame_rotation_std_rad=self._frame_rotation_std_rad,
            frame_range_std_m=uncertainty.frame_range_std_m,
            calibration_rotation_std_rad=calibration_std_rad,
            calibration_range_std_m=calibration_std.range_m,
            correctable_rotation_std_rad=correctable_std_rad,
            calibration_confidence=confidence,
        )


def _select_range_origin(
    snapshot: Snapshot, assessment: FixAssessment, has_toa_range: bool, is_site_trained: bool
) -> RangeOrigin:
    """Return the origin of the range in the `assessment` of `snapshot`.

    It is `TOA` if `has_toa_range`. It is `MULTIPATH` if the range is precise, and comes from a measured elevation or,
    if `is_site_trained`, from the reflections. Otherwise it is `NONE`, and the fix has only a bearing.
    """
    if has_toa_range:
        return RangeOrigin.TOA
    has_elevation = assessment.direction_cosine_v_std < math.inf and snapshot.mounting is not None
    is_measured = (is_site_trained or has_elevation) and assessment.is_range_precise
    return RangeOrigin.MULTIPATH if is_measured else RangeOrigin.NONE


def invalidate_faulty_fixes(fixes: list[Fix], error_codes: IntArray) -> list[Fix]:
    """Replace each of `fixes` whose front end `error_codes` entry is not zero by a fix that has only that reason."""
    return [
        Fix(fix.stamp_ns, fix.ue_id, fix.gnb, REASON_BY_ERROR_CODE[code], model_id=fix.model_id) if code else fix
        for fix, code in zip(fixes, error_codes.tolist(), strict=True)
    ]
