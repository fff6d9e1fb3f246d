"""The public entry point of estimation: check each snapshot against the model and route it to its pipeline."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, Self

from nr_positioning.core.errors import ModelMismatchError, RecordingError, Refusal
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.messages import Message
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.direct_path.inference import check_networks
from nr_positioning.estimation.frontend.band_changes import BandChangeDetector, describe_band_change
from nr_positioning.estimation.frontend.repeat_detector import RepeatDetector
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.correction_store import parse_corrections
from nr_positioning.estimation.integrity.monitor import CalibrationMonitor
from nr_positioning.estimation.model.model import GnbModel, Model, PretrainedModel
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.pipeline import EstimationPipeline, Method, create_invalid_fix

__all__ = ["Locator", "Method"]

BATCH_SIZE = 64  # snapshots of a recording that are processed together. Measured: twice as many save only 2%
# These bound the memory if a source keeps changing its radio description or its gNB's name. With a site model, which
# admits only its own gNBs and arrays, both apply per gNB, so that no correction is ever discarded. Both are assumed.
MAX_PIPELINE_COUNT = 16
MAX_MONITOR_COUNT = 64  # must exceed `MAX_PIPELINE_COUNT`, so that no pipeline outlives its monitor
MISMATCH_REASONS = (Reason.WRONG_MODEL, Reason.BAND_CHANGED)  # for which a model can reject a snapshot


class _Rejection(NamedTuple):
    """Why no pipeline can process a snapshot."""

    reason: Reason
    error_message: str | Message = ""


class Locator:
    """Computes fixes for any number of UEs and gNBs. Single snapshots and batches run the same code.

    A locator is stateful, because it monitors the calibration over time: pass it the snapshots in their order. The
    monitors of a site model start from `stored_corrections`, by gNB name, and check them.

    Attributes:
        model: The networks and site data.
        model_id: The `Fix.model_id` of all fixes: the model's hash, or the name of a baseline method.
        max_range_m: The model's maximum range; with several gNBs, that of the first.
        is_site_trained: Whether a site model is in use.
    """

    def __init__(
        self,
        model: Model,
        method: Method = Method.TRANSFORMER,
        stored_corrections: Mapping[str, CalibrationCorrection] | None = None,
    ) -> None:
        self._stored_corrections = stored_corrections or {}
        self._method = Method(method)
        self._uses_networks = self._method is Method.TRANSFORMER
        if self._uses_networks:
            check_networks(model)
        # Both are in order from least to most recently used. The pipelines are by gNB name and `Radio.cache_key`.
        self._pipelines: OrderedDict[tuple[str, bytes], EstimationPipeline] = OrderedDict()
        self._gnb_by_monitor: OrderedDict[CalibrationMonitor, str] = OrderedDict()
        self._site_gnb_count = max(len(model.gnb_models), 1)
        self._repeat_detector = RepeatDetector()
        self._band_change_detector = BandChangeDetector()
        self.model = model
        self.model_id = model.id if self._uses_networks else str(method)
        self.max_range_m = model.pretrained.max_range_m
        self.is_site_trained = self._uses_networks and bool(model.gnb_models)

    @classmethod
    def load(cls, path: str | Path | None = None, method: Method = Method.TRANSFORMER) -> Self:
        """Create a locator for `method` with the model file at `path`, or with the default model if `path` is None."""
        return cls(load_model(path), method)

    @property
    def calibration_monitors(self) -> dict[str, CalibrationMonitor]:
        """The calibration monitor by gNB name. If a gNB describes several arrays, that of the most recent one."""
        return {gnb: monitor for monitor, gnb in self._gnb_by_monitor.items()}

    def restart_monitors(self, corrections_json: str) -> None:
        """Start again from `corrections_json`, or without corrections if it is empty, corrupt or for another model."""
        self._stored_corrections = parse_corrections(corrections_json, self.model) or {}
        self._pipelines.clear()
        self._gnb_by_monitor.clear()

    def locate(self, snapshot: Snapshot) -> Fix:
        """Return the fix of `snapshot`, which is invalid and has a `reason` if the CSI is faulty.

        Raise `ModelMismatchError` if the model does not support the snapshot's radio, mounting, timing or gNB.
        """
        (fix,) = self.locate_batch([snapshot])
        if fix.reason in MISMATCH_REASONS and fix.error_message:
            raise ModelMismatchError(fix.error_message, gnb=snapshot.gnb)
        return fix

    def locate_all(self, snapshots: Iterable[Snapshot]) -> Iterator[Fix]:
        """Yield a fix for each of `snapshots`. A faulty snapshot gives an invalid fix.

        Raise `ModelMismatchError` if the model does not support the first snapshot that has a radio, and
        `RecordingError` if an entire batch before that one describes unsupported radios.
        """
        for batch in self.iterate_batches(snapshots):
            yield from self.locate_batch(batch)

    def iterate_batches(self, snapshots: Iterable[Snapshot]) -> Iterator[list[Snapshot]]:
        """Yield `snapshots` in batches for `locate_batch`, so that several locators can share one pass over them.

        Raise `Refusal` if the first snapshot that has a radio does not match the model, or if an entire batch before
        it describes unsupported radios.
        """
        iterator = iter(snapshots)
        is_model_checked = False
        while batch := list(islice(iterator, BATCH_SIZE)):
            if not is_model_checked:
                first_with_radio = next((snapshot for snapshot in batch if snapshot.radio), None)
                if first_with_radio:
                    is_model_checked = True
                    route = self._route_snapshot(first_with_radio)
                    if isinstance(route, _Rejection) and route.reason in MISMATCH_REASONS:
                        raise ModelMismatchError(route.error_message, gnb=first_with_radio.gnb)
                elif all(snapshot.problem for snapshot in batch):
                    raise RecordingError(batch[0].problem)
            yield batch

    def locate_batch(self, snapshots: Sequence[Snapshot]) -> list[Fix]:
        """Return a fix for each of `snapshots`, without raising `Refusal`, so that a live stream continues.

        A snapshot that is malformed or does not match the model gives an invalid fix with an `error_message`.
        """
        fixes = []
        for route, group in groupby(snapshots, self._route_new_snapshot):
            if isinstance(route, _Rejection):
                fixes += [
                    create_invalid_fix(snapshot, route.reason, self.model_id, str(route.error_message))
                    for snapshot in group
                ]
            else:
                fixes += route.locate_snapshots(list(group))
        for index, snapshot in enumerate(snapshots):
            if self._band_change_detector.check_change(snapshot, fixes[index].reason):
                fixes[index] = create_invalid_fix(snapshot, Reason.BAND_CHANGED, self.model_id)
        return fixes

    def _route_new_snapshot(self, snapshot: Snapshot) -> EstimationPipeline | _Rejection:
        """Return the result of `_route_snapshot`, or a rejection if `snapshot` repeats earlier CSI."""
        route = self._route_snapshot(snapshot)
        if isinstance(route, EstimationPipeline) and self._repeat_detector.check_repeat(snapshot):
            return _Rejection(Reason.REPEATED_CSI)
        return route

    def _route_snapshot(self, snapshot: Snapshot) -> EstimationPipeline | _Rejection:
        """Return the pipeline for `snapshot`, which is created on first use, or the reason why none can process it."""
        if snapshot.radio is None:
            return _Rejection(Reason.MALFORMED, snapshot.problem)
        if self.is_site_trained and snapshot.gnb in self.model.excluded_gnbs:
            return _Rejection(Reason.EXCLUDED_GNB)
        try:
            snapshot.radio.check_mounting(snapshot.mounting)
            model = self._select_model(snapshot)
            if self._uses_networks and model.radio and (message := describe_band_change(model.radio, snapshot.radio)):
                return _Rejection(Reason.BAND_CHANGED, message)
            pipeline = self._get_or_create_pipeline(snapshot.gnb, snapshot.radio, model)
            model.check_delay_period(pipeline.front_end.delay_period_s, snapshot.timing)
        except Refusal as error:
            return _Rejection(Reason.WRONG_MODEL, error.message)
        return pipeline if snapshot.csi.shape == snapshot.radio.shape else _Rejection(Reason.WRONG_LENGTH)

    def _select_model(self, snapshot: Snapshot) -> PretrainedModel | GnbModel:
        """Return the part of the model that applies to `snapshot`. Raise `Refusal` if a site model has none."""
        if self.is_site_trained:
            gnb_model = self.model.get_gnb_model(snapshot)
            gnb_model.check_timing(snapshot)
            return gnb_model
        if snapshot.gnb in self.model.gnb_models:  # a baseline method uses only its maximum range
            return self.model.gnb_models[snapshot.gnb].pretrained
        return self.model.pretrained

    def _get_or_create_pipeline(self, gnb: str, radio: Radio, model: PretrainedModel | GnbModel) -> EstimationPipeline:
        """Return the pipeline of `gnb` and `radio` from the LRU cache, or create it with `model`."""
        key = (gnb, radio.cache_key)
        pipeline = self._pipelines.get(key)
        if pipeline is None:
            if self._uses_networks:
                model.check_radio(radio)
            monitor = self._get_or_create_monitor(gnb, radio, model if isinstance(model, GnbModel) else None)
            pipeline = EstimationPipeline(radio, model, self._method, self.model_id, monitor)
            self._pipelines[key] = pipeline
            if len(self._pipelines) > MAX_PIPELINE_COUNT * self._site_gnb_count:
                _, evicted_pipeline = self._pipelines.popitem(last=False)
                evicted_pipeline.calibration_monitor.remove_tone_list(evicted_pipeline.context)
        self._pipelines.move_to_end(key)
        self._gnb_by_monitor.move_to_end(pipeline.calibration_monitor)
        return pipeline

    def _get_or_create_monitor(self, gnb: str, radio: Radio, gnb_model: GnbModel | None) -> CalibrationMonitor:
        """Return the monitor of `gnb` for the array of `radio`, or create it with `gnb_model`."""
        for monitor, monitored_gnb in self._gnb_by_monitor.items():
            # All radios that a site model admits have its array, though two may differ by twice the tolerance.
            if monitored_gnb == gnb and (gnb_model or not monitor.radio.describe_array_differences(radio)):
                return monitor
        monitor = CalibrationMonitor(gnb_model, radio, stored_correction=self._stored_corrections.get(gnb))
        self._gnb_by_monitor[monitor] = gnb
        if len(self._gnb_by_monitor) > MAX_MONITOR_COUNT * self._site_gnb_count:
            self._gnb_by_monitor.popitem(last=False)
        return monitor
