"""Automatic binding of new RNTIs to the robots of a fleet. The CSI and fixes of an unbound UE are not published."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median_low

from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.locator import Locator
from nr_positioning.sources.association.rnti_table import RntiTable, RrcConnection
from nr_positioning.sources.association.track_matching import TrackMatcher

MIN_FIX_PERIOD_NS = 150_000_000  # For each unbound UE. Assumed: more frequent fixes only repeat their errors.


class RntiAssociator:
    """Locates the unbound UEs of `gnb`, and binds in `rnti_table` those whose fixes match a robot's track.

    `locator` must not be shared with positioning, so that unknown UEs cannot affect the robots' online calibration.
    The caller passes the robots' tracked poses to `matcher`.
    """

    def __init__(self, site: Site, gnb: str, locator: Locator, rnti_table: RntiTable) -> None:
        self.matcher: TrackMatcher[RrcConnection] = TrackMatcher(site, gnb)
        self.invalid_fix_message = ""  # why the latest fix was invalid; empty if it was valid
        self._site = site
        self._gnb = gnb
        self._locator = locator
        self._rnti_table = rnti_table
        self._last_fix_ns: dict[RrcConnection, int] = {}

    @property
    def missing_ue_ids(self) -> set[str]:
        """The fleet's robots that have no RNTI, or whose RNTI has had only noise for longer than the timeout."""
        return self._rnti_table.find_missing_ues(self._site.fleet)

    def process_snapshots(self, occasions: Iterable[tuple[RrcConnection, Snapshot]]) -> None:
        """Locate the unbound UEs' `occasions` and pass the fixes to the matcher, if it has any robot's track.

        `occasions` holds each snapshot with the connection that sent it. They are decimated to MIN_FIX_PERIOD_NS.
        """
        if not self.matcher.tracked_ue_ids:
            return
        selected_occasions = self._decimate_occasions(occasions)
        if not selected_occasions:
            return

        # An unbound UE's antenna height is unknown, and has little effect on the AoA and the slant range.
        _, median_height_ue_id = median_low(
            (self._site.get_robot(ue_id).antenna_height_m, ue_id) for ue_id in self.matcher.tracked_ue_ids
        )
        snapshots = []
        for connection, snapshot in selected_occasions:
            configured = self._site.configure_snapshot(replace(snapshot, gnb=self._gnb, ue_id=median_height_ue_id))
            snapshots.append(replace(configured, ue_id=str(connection)))  # the locator keeps state for each UE id

        for (connection, _), fix in zip(selected_occasions, self._locator.locate_batch(snapshots), strict=True):
            self.matcher.add_fix(connection, fix)
            explanation = fix.reason.explanation if fix.reason else ""
            self.invalid_fix_message = fix.error_message or explanation

    def bind_matched_connections(self) -> list[tuple[RrcConnection, str]]:
        """Bind each connection that matches a robot unambiguously, and return the new (connection, UE id) pairs.

        This first discards the buffered fixes of connections that are bound or have ended, and the tracks of robots
        that are not in `missing_ue_ids`.
        """
        unbound_connections = self._rnti_table.get_unbound_connections()
        self.matcher.retain_candidates(unbound_connections, self.missing_ue_ids)
        self._last_fix_ns = {
            connection: stamp_ns
            for connection, stamp_ns in self._last_fix_ns.items()
            if connection in unbound_connections
        }
        new_bindings = []
        for connection, ue_id in self.matcher.find_matches(self._rnti_table.can_bind):
            is_bound = self._rnti_table.bind_if_unassigned(connection, ue_id)
            if is_bound:
                new_bindings.append((connection, ue_id))
        return new_bindings

    def _decimate_occasions(
        self, occasions: Iterable[tuple[RrcConnection, Snapshot]]
    ) -> list[tuple[RrcConnection, Snapshot]]:
        """Select from `occasions` at most one per MIN_FIX_PERIOD_NS for each connection, and record its stamp."""
        selected_occasions = []
        for connection, snapshot in occasions:
            if abs(snapshot.stamp_ns - self._last_fix_ns.get(connection, 0)) >= MIN_FIX_PERIOD_NS:
                self._last_fix_ns[connection] = snapshot.stamp_ns
                selected_occasions.append((connection, snapshot))
        return selected_occasions
