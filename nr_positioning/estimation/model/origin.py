"""Where the parts of a site model come from. No single fix depends on it, so it is not part of the model's id."""

from dataclasses import dataclass
from typing import Any, Self

from nr_positioning.core.site import Gnb


@dataclass(frozen=True)
class GnbOrigin:
    """The training of one gNB's model, and that gNB's entry in the site file that belongs to the result."""

    history: tuple[str, ...]  # a sentence for the training, and one for each later update
    height_m: float | None
    pose_in_map: tuple[float, float, float] | None
    position_std_m: float
    yaw_std_rad: float
    # The error of `pose_in_map` relative to the other gNBs' poses, as an angle; None unless true positions showed it.
    relative_yaw_std_rad: float | None = None
    # For the report, if training has fitted `pose_in_map`: the pose before that, and the reflection points in the map.
    measured_pose_in_map: tuple[float, float, float] | None = None
    reflection_points_m: tuple[tuple[float, float], ...] = ()

    @classmethod
    def from_configuration(cls, gnb: Gnb, history: tuple[str, ...]) -> Self:
        """Create the origin of a model with `history` that belongs to the site file's entry `gnb`."""
        return cls(history, gnb.height_m, gnb.pose_in_map, gnb.position_std_m, gnb.yaw_std_rad)

    def get_relative_yaw_std(self, gnb: Gnb) -> float:
        """Return the yaw std in radians, relative to the other gNBs, of the site file's current entry `gnb`."""
        if self.relative_yaw_std_rad is None or gnb.pose_in_map != self.pose_in_map:
            return gnb.yaw_std_rad
        return min(self.relative_yaw_std_rad, gnb.yaw_std_rad)

    def encode_json(self) -> dict[str, Any]:
        """Return the section of the model file. Its keys are part of the format."""
        return {
            "history": list(self.history),
            "height_m": self.height_m,
            "pose_in_map": self.pose_in_map and list(map(float, self.pose_in_map)),
            "position_std_m": float(self.position_std_m),
            "yaw_std_rad": float(self.yaw_std_rad),
            "relative_yaw_std_rad": self.relative_yaw_std_rad,
            "measured_pose_in_map": self.measured_pose_in_map and list(map(float, self.measured_pose_in_map)),
            "reflection_points_m": self.reflection_points_m,
        }

    @classmethod
    def decode_json(cls, stored: dict[str, Any]) -> Self:
        """Build the origin from the `stored` result of `encode_json`."""
        return cls(
            history=tuple(stored["history"]),
            height_m=stored["height_m"],
            pose_in_map=stored["pose_in_map"] and tuple(stored["pose_in_map"]),
            position_std_m=stored["position_std_m"],
            yaw_std_rad=stored["yaw_std_rad"],
            relative_yaw_std_rad=stored.get("relative_yaw_std_rad"),
            measured_pose_in_map=stored.get("measured_pose_in_map") and tuple(stored["measured_pose_in_map"]),
            reflection_points_m=tuple((float(x_m), float(y_m)) for x_m, y_m in stored.get("reflection_points_m", ())),
        )
