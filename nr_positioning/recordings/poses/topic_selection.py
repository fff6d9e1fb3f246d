"""Selection of the odometry and of the reference (ground truth) among the pose sources of a bag.

`core.tf.reference_policy` decides which sources can be the reference. This module adds the evidence that needs a whole
bag, and ranks the candidates. docs/recordings.md states the rules for users.
"""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nr_positioning.core.errors import RecordingError
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.site import Site
from nr_positioning.core.tf.frame_names import strip_frame_prefix
from nr_positioning.core.tf.reference_policy import (
    DERIVED_EXCLUSION,
    Exclusion,
    find_tf_exclusion,
    find_topic_exclusion,
    is_eligible,
    is_raw_odometry,
)
from nr_positioning.recordings import msg
from nr_positioning.recordings.poses.recorded_poses import RecordedPoses, RecordedPoseSource
from nr_positioning.recordings.rosbag.storage import BagTopic
from nr_positioning.recordings.selection import NO_SOURCE, is_same_topic

_COMMAND_TOPIC_PATTERN = re.compile(r"goal|initial_?pose|set_pose")  # poses that are commands, not measurements
_POSE_TYPES = (msg.POSE, msg.POSE_WITH_COVARIANCE, msg.ODOMETRY, msg.TF)
_PACKAGE_EKF_TOPIC = "/fused/odometry"  # from robot_localization, so its variances do not identify this package

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceSelectionParameters:
    """The thresholds for the automatic selection of a reference."""

    # Two sources that are closer are copies. Assumed: independent estimators never agree this well.
    duplicate_distance_m: float = 0.005
    # The quantile of their distances that is compared with it. Assumed.
    duplicate_quantile: float = 0.75
    # A topic that covers at most this fraction of its duration without gaps ranks below tf. Assumed.
    max_sparse_coverage: float = 0.5


PARAMETERS = ReferenceSelectionParameters()


@dataclass(frozen=True)
class PoseSourceSelector:
    """Selects sources in `poses` for the robot `ue_id`, whose CSI is from `gnb`, by the frames of `site`."""

    poses: RecordedPoses
    site: Site
    gnb: str
    ue_id: str

    def select_odometry(self, name: str | None) -> RecordedPoseSource | None:
        """Return the odometry source on the topic `name`, or else the only best candidate, or None."""
        if name is None:
            return _select_unique_source(self._odometry_candidates, Setting.ODOMETRY)
        if name == NO_SOURCE:
            return None
        return find_source_by_topic(name, self._odom_frame_sources, Setting.ODOMETRY)

    def select_reference(self, name: str | None, odometry_name: str | None = None) -> RecordedPoseSource | None:
        """Return the reference source on the topic `name`, or else the only best candidate, or None.

        The order of preference is: a dense pose topic, the tf chain from the map to the base, a sparse pose topic.
        Raw odometry, poses that depend on the fixes, commands such as goals, and the topic `odometry_name`, which the
        user selected as odometry, are not candidates. A dense topic is one that does not consist mostly of gaps.
        """
        if name == NO_SOURCE:
            return None
        tf_sources = list(self.poses.find_tf_sources(self.site.frames.map, self.site.frames.base))
        if name is not None:
            source = find_source_by_topic(name, self._topic_sources + tf_sources, Setting.REFERENCE)
            exclusion = self._find_exclusion(source)
            if exclusion and not is_eligible(exclusion, is_declared=True):
                raise RecordingError(
                    f"{name} cannot be the reference: {exclusion.reason}. Name another, or give ",
                    Setting.REFERENCE.with_value(NO_SOURCE),
                )
            return source

        candidates = [
            source
            for source in self._topic_sources
            if not self._is_raw_odometry(source)
            and not self._is_derived(source)
            and not _COMMAND_TOPIC_PATTERN.search(source.topic.name)
            and not is_same_topic(odometry_name or "", source.topic.name)
        ]
        dense_sources = [source for source in candidates if _is_dense(source)]
        sparse_sources = [source for source in candidates if source not in dense_sources]
        for tier in (dense_sources, tf_sources, sparse_sources):
            streams = self._filter_by_namespace([source for source in tier if _has_several_poses(source)])
            if independent_sources := self._filter_independent_sources(streams):
                return _select_unique_source(independent_sources, Setting.REFERENCE)
        return None

    @cached_property
    def _topic_sources(self) -> list[RecordedPoseSource]:
        """All pose topics, in the map if possible. Those in the gNB frame stay there: another site can move the gNB."""
        return list(self.poses.find_topic_sources(self.site.frames.map, preserved_frames=[self.gnb]))

    @cached_property
    def _odom_frame_sources(self) -> list[RecordedPoseSource]:
        """The pose topics that are not derived from fixes, in odom if possible, and tf from odom to the base."""
        frames = self.site.frames
        topic_sources = [
            source for source in self.poses.find_topic_sources(frames.odom) if not self._is_derived(source)
        ]
        return [*topic_sources, *self.poses.find_tf_sources(frames.odom, frames.base)]

    @cached_property
    def _odometry_candidates(self) -> list[RecordedPoseSource]:
        """The sources for automatic selection of the odometry, which are all of the best available kind.

        In order of preference, the kinds (tiers) are: raw Odometry topics, tf from odom to the base, and Odometry
        topics in a frame with no link to the map. Sources that are all zeros count only if no tier has any other.
        """
        raw_topics = [
            source
            for source in self._odom_frame_sources
            if source.topic.msgtype == msg.ODOMETRY and self._is_raw_odometry(source)
        ]
        tf_sources = [source for source in self._odom_frame_sources if source.pose_history is None]
        unanchored_topics = [source for source in self._topic_sources if self._is_unanchored_odometry(source)]
        tiers = [self._filter_by_namespace(tier) for tier in (raw_topics, tf_sources, unanchored_topics)]
        nonzero_tiers = [[source for source in tier if not source.is_all_zero] for tier in tiers]
        return next(filter(None, nonzero_tiers + tiers), [])

    @cached_property
    def _package_ekf_topics(self) -> set[str]:
        """The output topic of the package's EKF in each namespace in which its nodes published."""
        package_topics = self.poses.fix_topics | {
            source.topic.name
            for source in self._topic_sources
            if source.pose_history and source.pose_history.is_published_by_this_package
        }
        return {name.rpartition("/")[0] + _PACKAGE_EKF_TOPIC for name in package_topics}

    def _filter_independent_sources(self, sources: list[RecordedPoseSource]) -> list[RecordedPoseSource]:
        """Return the `sources` that can be the reference without confirmation, and log a warning for each other."""
        independent_sources = []
        for source in sources:
            name = source.topic.name
            exclusion = self._find_exclusion(source)
            if exclusion is None:
                independent_sources.append(source)
            elif exclusion.is_overridable:
                _log.warning(
                    Message(
                        f"{name} is not used as the reference: {exclusion.reason}. ",
                        "If it is independent ground truth, give ",
                        Setting.REFERENCE.with_value(name),
                    )
                )
            else:
                _log.warning("%s is not used as the reference: %s", name, exclusion.reason)
        return independent_sources

    def _find_exclusion(self, source: RecordedPoseSource) -> Exclusion | None:
        """Return the reason why `source` cannot be the reference, or None.

        A reason that the user cannot override by naming the topic takes precedence over one that they can.
        """
        frames = self.site.frames
        history = source.pose_history
        if history is None:
            map_topics = (topic for topic in self._topic_sources if topic.header_frame == frames.map)
            are_fixes_fused = self._is_marked_as_derived(source) or any(map(self._is_derived, map_topics))
            exclusion = find_tf_exclusion(source.chain, self.poses.tf_histories, frames, are_fixes_fused)
        else:
            exclusion = find_topic_exclusion(source.topic.name, history, frames, self._is_derived(source))
            if exclusion is not DERIVED_EXCLUSION and not history.position_m.any():
                return Exclusion("its positions are all zeros")
        if not is_eligible(exclusion, is_declared=True):
            return exclusion

        for original in self.poses.find_topic_sources(frames.map):
            if self._is_derived(original) and _is_duplicate(source, original):
                return Exclusion(f"it repeats {original.topic.name}, which is derived from the 5G fixes")
        if source.topic.msgtype == msg.ODOMETRY and source in self._odometry_candidates:
            reason = f"it may be odometry, since no transform joins its frame {source.header_frame!r} to the map"
            return Exclusion(reason, is_overridable=True)
        return exclusion

    def _is_derived(self, source: RecordedPoseSource) -> bool:
        """Return whether `source` is a pose topic that this package publishes, or that depends on its fixes."""
        if source.topic.msgtype == msg.ODOMETRY and source.topic.name in self._package_ekf_topics:
            return True
        if source.pose_history is None:
            return False
        return source.pose_history.is_published_by_this_package or self._is_marked_as_derived(source)

    def _is_marked_as_derived(self, source: RecordedPoseSource) -> bool:
        """Return whether the recorder marked the topic of `source` as depending on fixes."""
        return any(is_same_topic(name, source.topic.name) for name in self.poses.derived_topics)

    def _is_raw_odometry(self, source: RecordedPoseSource) -> bool:
        """Return whether `source` is a pose topic that is dead reckoning, and therefore drifts."""
        history = source.pose_history
        return history is not None and is_raw_odometry(source.topic.name, history, self.site.frames)

    def _is_unanchored_odometry(self, source: RecordedPoseSource) -> bool:
        """Return whether `source` is an Odometry topic in a frame with no link to the map, as lidar odometry is."""
        global_frames = (strip_frame_prefix(self.site.frames.map), "map", "world", self.gnb)
        is_anchored = strip_frame_prefix(source.chain.parent_frame) in global_frames
        return source.topic.msgtype == msg.ODOMETRY and not is_anchored and not self._is_derived(source)

    def _filter_by_namespace(self, sources: list[RecordedPoseSource]) -> list[RecordedPoseSource]:
        """Return the `sources` in this robot's namespace or, if there are none, those in no robot's namespace."""
        prefixes = {ue_id: f"/{robot.namespace.strip('/')}/" for ue_id, robot in self.site.fleet.items()}
        prefix = prefixes.get(self.ue_id)
        robot_sources = [source for source in sources if prefix and source.topic.name.startswith(prefix)]
        fleet_prefixes = tuple(prefixes.values())
        return robot_sources or [source for source in sources if not source.topic.name.startswith(fleet_prefixes)]


def check_pose_topic_type(name: str | None, topics: Collection[BagTopic], setting: Setting) -> None:
    """Raise a RecordingError that names `setting` if `topics` have `name`, but only with types that hold no pose."""
    types = sorted({topic.msgtype for topic in topics if name and is_same_topic(name, topic.name)})
    if name and types and set(types).isdisjoint(_POSE_TYPES):
        raise RecordingError(
            setting.with_value(name), f": its type is {types[0]}, but must be one of {', '.join(_POSE_TYPES)}"
        )


def find_source_by_topic(name: str, sources: list[RecordedPoseSource], setting: Setting) -> RecordedPoseSource:
    """Return the first of `sources` on the topic `name`, or raise a RecordingError that names `setting`."""
    for source in sources:
        if is_same_topic(name, source.topic.name):
            return source
    raise RecordingError(
        setting.with_value(name),
        ": the bag has no such poses (a tf chain runs between the site file's frames). "
        f"It has {_format_sources(sources) or 'none'}",
    )


def _select_unique_source(sources: list[RecordedPoseSource], setting: Setting) -> RecordedPoseSource | None:
    """Return the only one of `sources`, or None. For several, raise a RecordingError that asks for `setting`."""
    if len(sources) > 1:
        raise RecordingError(
            f"several topics could be the {setting.value}: give ",
            setting,
            f" with one of {_format_sources(sources)}, or none",
        )
    return sources[0] if sources else None


def _is_dense(source: RecordedPoseSource) -> bool:
    """Return whether the poses of `source` cover more than `max_sparse_coverage` of its duration without gaps."""
    return source.chain.compute_trajectory().time_coverage_fraction > PARAMETERS.max_sparse_coverage


def _has_several_poses(source: RecordedPoseSource) -> bool:
    """Return whether every dynamic transform of `source` has more than one message."""
    return all(len(history) > 1 for history in source.chain.dynamic_histories)


def _is_duplicate(source: RecordedPoseSource, original: RecordedPoseSource) -> bool:
    """Return whether the positions of `source` repeat those of `original`, at the stamps of `original`."""
    original_trajectory = original.chain.compute_trajectory()
    interpolated_pose = source.chain.compute_trajectory().interpolate_pose(original_trajectory.stamp_ns)
    difference = interpolated_pose - original_trajectory.pose
    distance_m = np.hypot(difference[:, 0], difference[:, 1])
    distance_m = distance_m[np.isfinite(distance_m)]
    if not len(distance_m):
        return False
    return bool(np.quantile(distance_m, PARAMETERS.duplicate_quantile) < PARAMETERS.duplicate_distance_m)


def _format_sources(sources: Collection[RecordedPoseSource]) -> str:
    """Format the topic names and header frames of `sources` as a sorted list, for an error message."""
    return ", ".join(sorted(f"{source.topic.name} (in {source.header_frame!r})" for source in sources))
