"""Reading of a Nav2 occupancy map: a YAML file and the image that it names, interpreted as map_server does."""

import logging
import reprlib
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from scipy import ndimage

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.se2 import invert_pose, transform_points

# The states of a pixel. They are ordered so that the minimum of several is the most restrictive.
OCCUPIED = 0
UNKNOWN = 1
FREE = 2

# Pixel values, specified by Nav2's map_server and map_saver.
MAX_PIXEL_VALUE = 255
RAW_OCCUPIED_VALUE = 100  # in raw mode, a pixel is an occupancy in percent, and a larger value means unknown
MAP_SAVER_UNKNOWN_VALUE = 205  # the grey that map_saver writes for unknown space

MAX_YAML_BYTES = 64 * 1024  # The size limit of the metadata file. Assumed.

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class OccupancyMap:
    """A grid of `OCCUPIED`, `UNKNOWN` and `FREE` pixels, with its pose in the map frame."""

    occupancy: NDArray[np.uint8]  # [rows, columns], along the y and x axes of `origin`
    resolution_m: float
    origin: FloatArray  # [3] the pose of the outer corner of pixel (0, 0)

    def convert_to_pixel(self, position_m: FloatArray) -> FloatArray:
        """Convert `position_m`, [..., 2] in the map frame, to (row, column), which is integral at a pixel's centre."""
        position_in_grid_m = transform_points(invert_pose(self.origin), position_m)  # (x, y) from the outer corner
        return position_in_grid_m[..., ::-1] / self.resolution_m - 0.5

    def convert_to_position(self, pixel: FloatArray) -> FloatArray:
        """Convert `pixel`, [..., 2] as (row, column), to (x, y) in the map frame."""
        return transform_points(self.origin, (pixel[..., ::-1] + 0.5) * self.resolution_m)

    def compute_corners(self) -> FloatArray:
        """Return the four outer corners of the grid, [4, 2] in the map frame."""
        return self.convert_to_position(np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * self.occupancy.shape - 0.5)

    def crop_pixels(self, first_pixel: FloatArray, last_pixel: FloatArray) -> Self:
        """Return the part from `first_pixel` to `last_pixel` inclusive, each (row, column), clipped to the map."""
        start = np.clip(first_pixel, 0, self.occupancy.shape).astype(int)
        stop = np.clip(last_pixel + 1, 0, self.occupancy.shape).astype(int)
        corner_m = self.convert_to_position(start - 0.5)  # the outer corner is half a pixel before the centre
        return replace(
            self,
            occupancy=self.occupancy[start[0] : stop[0], start[1] : stop[1]],
            origin=np.r_[corner_m, self.origin[2]],
        )

    def crop_to_known_pixels(self) -> Self:
        """Return the bounding box of the pixels that are not `UNKNOWN`, of which there must be one."""
        is_known = self.occupancy != UNKNOWN
        rows = np.flatnonzero(is_known.any(axis=1))
        columns = np.flatnonzero(is_known.any(axis=0))
        return self.crop_pixels(np.array([rows[0], columns[0]]), np.array([rows[-1], columns[-1]]))

    def sample_occupancy(self, position_m: FloatArray) -> NDArray[np.uint8]:
        """Return the state of the pixel at each of `position_m`, [n, 2] in the map frame; `UNKNOWN` off the map."""
        pixel = self.convert_to_pixel(position_m)
        return np.asarray(ndimage.map_coordinates(self.occupancy, pixel.T, order=0, mode="grid-constant", cval=UNKNOWN))

    def compute_free_space_distance(self, position_m: FloatArray) -> FloatArray:
        """Return the distance in metres from each of `position_m`, [n, 2] in the map, to the nearest free pixel."""
        pixel = self.convert_to_pixel(position_m)
        return np.asarray(ndimage.map_coordinates(self._free_space_distance_m, pixel.T, order=1, mode="nearest"))

    @cached_property
    def _free_space_distance_m(self) -> FloatArray:
        """The distance from each pixel to the nearest free one, [rows, columns]."""
        return np.asarray(ndimage.distance_transform_edt(self.occupancy != FREE) * self.resolution_m)

    def exclude_exterior(self, interior_positions_m: FloatArray) -> Self:
        """Return the map without the free space around the building, such as the white page of a drawn plan.

        That is a connected free region which reaches all four edges of the map, while `interior_positions_m`, [n, 2]
        in the map frame, lie in other free regions. It becomes `UNKNOWN`, and the map is cropped.
        """
        labels, _ = ndimage.label(self.occupancy == FREE)
        pixel = self.convert_to_pixel(interior_positions_m)
        interior_labels = set(ndimage.map_coordinates(labels, pixel.T, order=0, mode="grid-constant")) - {0}
        edge_labels = set(labels[0]) & set(labels[-1]) & set(labels[:, 0]) & set(labels[:, -1])
        exterior_labels = edge_labels - interior_labels - {0}  # label 0 is all that is not free
        if not (interior_labels and exterior_labels):
            return self
        occupancy = self.occupancy.copy()
        occupancy[np.isin(labels, list(exterior_labels))] = UNKNOWN
        return replace(self, occupancy=occupancy).crop_to_known_pixels()


def _convert_to_lower_case(value: object) -> object:
    """Return `value` in lower case if it is text. Converting nested YAML aliases to text takes exponential time."""
    return value.lower() if isinstance(value, str) else value


class _MapMetadata(BaseModel, allow_inf_nan=False):
    """The keys of map_server's YAML file."""

    image: str = Field(min_length=1)
    resolution: float = Field(ge=0.001, le=2)  # In metres per pixel. The limits are assumed.
    origin: tuple[float, float, float]
    negate: bool
    occupied_thresh: float = Field(ge=0, le=1)
    free_thresh: float = Field(ge=0, le=1)
    mode: Annotated[Literal["trinary", "scale", "raw"], BeforeValidator(_convert_to_lower_case)] = "trinary"

    def build_state_table(self) -> NDArray[np.uint8]:
        """Build the lookup table, [256], from a pixel's value to `OCCUPIED`, `UNKNOWN` or `FREE`.

        The value gives an occupancy probability, by `mode` and `negate`, which is compared with the two thresholds.
        """
        pixel_value = np.arange(MAX_PIXEL_VALUE + 1)
        if self.mode == "raw":
            probability = pixel_value / RAW_OCCUPIED_VALUE
        elif self.negate:
            probability = pixel_value / MAX_PIXEL_VALUE
        else:
            probability = 1 - pixel_value / MAX_PIXEL_VALUE
        conditions = [probability > 1, probability <= self.free_thresh, probability >= self.occupied_thresh]
        return np.select(conditions, [UNKNOWN, FREE, OCCUPIED], UNKNOWN).astype(np.uint8)


class _GreyImage(NamedTuple):
    values: NDArray[np.uint8]  # [rows, columns], from the top row down
    is_opaque: BoolArray | None = None  # [rows, columns]; None for a greyscale image without transparency


def read_occupancy_map(path: Path) -> OccupancyMap:
    """Read the map whose YAML file is at `path`, cropped to the bounding box of its known pixels.

    Row 0 of the result is the bottom of the image. The yaw of the origin is ignored, as Nav2's AMCL and costmaps
    ignore it. Raise `Refusal` if the files are invalid or show no free space.
    """
    metadata = _read_metadata(path)
    if metadata.free_thresh >= metadata.occupied_thresh:
        raise ConfigurationError(f"the map {path}: free_thresh must be below occupied_thresh")
    image = _read_image(path.parent / metadata.image)

    state_table = metadata.build_state_table()
    # With map_saver's default free_thresh, its unknown grey would be free, and so would all space outside the walls.
    # That grey therefore becomes UNKNOWN unless it is OCCUPIED, or the image has no lighter value to mark free space.
    if metadata.mode == "trinary" and not metadata.negate and image.values.max() > MAP_SAVER_UNKNOWN_VALUE:
        state_table[MAP_SAVER_UNKNOWN_VALUE] = min(state_table[MAP_SAVER_UNKNOWN_VALUE], UNKNOWN)
    occupancy = state_table[image.values]
    remedy = "check its negate, mode and free_thresh"
    if image.is_opaque is not None and metadata.mode != "raw" and not image.is_opaque.all():
        occupancy[~image.is_opaque] = UNKNOWN
        remedy = "its image has transparent pixels, which are unknown space: export it on an opaque white background"
    if not (occupancy == FREE).any():
        raise ConfigurationError(f"the map {path} has no free space: {remedy}")

    x_m, y_m, yaw_rad = metadata.origin
    if yaw_rad:
        _logger.warning("the map %s: the origin's yaw of %g rad is ignored, as in Nav2's costmaps", path, yaw_rad)
    return OccupancyMap(occupancy[::-1], metadata.resolution, np.array([x_m, y_m, 0])).crop_to_known_pixels()  # y is up


def _read_metadata(path: Path) -> _MapMetadata:
    """Parse and validate the YAML file at `path`. Raise `Refusal` with the first faulty line or key."""
    remedy = "name the YAML file that map_server loads"
    if path.stat().st_size > MAX_YAML_BYTES:
        raise ConfigurationError(f"{path} is too large for a map's metadata: {remedy}")
    try:
        return _MapMetadata.model_validate(yaml.load(path.read_bytes(), yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigurationError(f"the map {path}, line {line_number}: not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigurationError(f"{path} is not YAML text in UTF-8: {remedy}") from None
    except ValidationError as error:
        details = error.errors()[0]
        if not details["loc"]:
            raise ConfigurationError(f"{path} does not describe a map: {remedy}") from None
        key = details["loc"][0]
        if details["type"] == "missing":
            raise ConfigurationError(f"the map {path}: {key} is missing or incomplete") from None
        value_text = reprlib.Repr(maxlevel=1).repr(details["input"])  # nested YAML aliases expand exponentially
        raise ConfigurationError(f"the map {path}: {key} is {value_text}: {details['msg']}") from None


def _read_image(path: Path) -> _GreyImage:
    """Read the image at `path` as 8-bit grey. Raise `Refusal` if it cannot be read."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            if image.mode.startswith("I"):  # 16 bits, which Pillow's conversion would clip: keep the high byte
                return _GreyImage((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode in ("1", "L") and "transparency" not in image.info:
                return _GreyImage(np.asarray(image.convert("L")))
            grey, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA")), -1, 0)
            return _GreyImage(grey, is_opaque=alpha == MAX_PIXEL_VALUE)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ConfigurationError(
            f"cannot read the map's image {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
