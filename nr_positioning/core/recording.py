"""A recording of CSI and poses, independent of its file format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import DEFAULT_GNB, Snapshot
from nr_positioning.core.trajectory import Trajectory


@dataclass(frozen=True, eq=False)
class Recording:
    """The CSI of one UE at one gNB, read on demand, with the robot's odometry and ground truth if there are any."""

    read_raw_snapshots: Callable[[], Iterator[Snapshot]]  # starts a new pass over the snapshots as they are stored
    snapshot_count: int  # for progress bars only, since a damaged bag can hold fewer
    site: Site = field(default_factory=Site)
    gnb: str = DEFAULT_GNB
    ue_id: str = ""
    odometry: Trajectory | None = None  # the robot's base in the odometry frame
    reference: Trajectory | None = None  # the robot's base in the map frame
    position_m: FloatArray | None = None  # [snapshots, 3] the antenna's true position in the gNB frame
    angle_rad: FloatArray | None = None  # [snapshots] the true AoA, if no position is known
    raw_stamp_ns: IntArray | None = None  # [snapshots] the stored stamps, if they are known without a pass
    # Returns the calibration corrections that the live node had at the start, as JSON; "" if none were recorded.
    read_initial_corrections: Callable[[], str] = str

    @cached_property
    def stamp_ns(self) -> IntArray:
        """The stamps of `iterate_snapshots`, [snapshots]. Without `raw_stamp_ns`, the first access reads all CSI."""
        raw_stamp_ns = self.raw_stamp_ns
        if raw_stamp_ns is None:
            raw_stamp_ns = np.array([snapshot.stamp_ns for snapshot in self.read_raw_snapshots()])
        return raw_stamp_ns + self.site.get_gnb(self.gnb).clock_offset_ns

    def iterate_snapshots(self) -> Iterator[Snapshot]:
        """Iterate over the snapshots with the site's clock offset, mounting and delay offset applied."""
        return map(self.site.configure_snapshot, self.read_raw_snapshots())

    def compute_true_positions(self, stamp_ns: IntArray) -> FloatArray | None:
        """Return the antenna's true positions in the gNB frame, [snapshots, 2], with NaN in the reference's gaps.

        `stamp_ns` must hold the stamps of all of `iterate_snapshots`. Return None unless the recording has
        `position_m`, or has a `reference` and the gNB's pose in the map.
        """
        if self.position_m is not None:
            return self.position_m[:, :2]
        if self.reference is None:
            return None
        return self.site.compute_antenna_in_gnb(self.reference.interpolate_pose(stamp_ns), self.gnb, self.ue_id)
