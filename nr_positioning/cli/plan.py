"""The `plan` command."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from nr_positioning.core.errors import OutputError
from nr_positioning.core.snapshot import Timing
from nr_positioning.site_file import read_site

if TYPE_CHECKING:
    from nr_positioning.commissioning.coverage_prediction import CoveragePrediction

MIN_HIDDEN_FRACTION = 0.01  # Of the floor; unknown pixels that hide less get no remark. Assumed.
MAX_UNENCLOSED_FRACTION = 0.1  # Of the floor; more outside the walls gets a remark. Assumed.


def plan_coverage(
    map_file: Annotated[Path, typer.Argument(metavar="MAP.yaml", help="A Nav2 map, as map_server loads it.")],
    site: Annotated[Path, typer.Option(help="A site file with the heights, and each gNB's pose_in_map.")],
    out: Annotated[Path, typer.Option(help="The PNG file to write. Only an earlier plot is replaced.")],
    obstacle_height_m: Annotated[
        float | None, typer.Option(min=0, help="The height of all obstacles in the map. Default: up to the ceiling.")
    ] = None,
    timing: Annotated[
        Timing, typer.Option(help="What the absolute delay means. A commercial UE has unknown.")
    ] = Timing.UNKNOWN,
    target_m: Annotated[  # The limits and the default are assumed.
        float, typer.Option(min=0.01, max=100, help="The largest p90 error that counts as served.")
    ] = 1.0,
    ue: Annotated[str, typer.Option(help="The UE in the site file whose antenna height applies.")] = "",
) -> None:
    """Plot each gNB's line-of-sight coverage and the predicted position error on a map."""
    from nr_positioning.commissioning.coverage_prediction import predict_coverage
    from nr_positioning.commissioning.occupancy_map import read_occupancy_map
    from nr_positioning.commissioning.plots import is_replaceable_plot, write_coverage_prediction_plot

    height_m = math.inf if obstacle_height_m is None else obstacle_height_m
    if math.isnan(height_m) or math.isnan(target_m):
        raise typer.BadParameter("--obstacle-height-m and --target-m must be numbers, not NaN")
    if out.suffix.lower() != ".png":
        raise OutputError(f"the plot is a PNG file: name it {out.stem}.png", path=out)
    if not is_replaceable_plot(out):
        raise OutputError(f"{out} exists, and is not a plot written by this command: choose another name", path=out)
    planned_site = read_site(site)
    prediction = predict_coverage(read_occupancy_map(map_file), planned_site, timing, height_m, ue)

    is_served = prediction.p90_m <= target_m
    headline = (
        f"Served: {prediction.compute_area_fraction(is_served):.0%} of {prediction.free_area_m2:.0f} m² of floor, "
        f"within {target_m:g} m"
    )
    height_assumption = "reach the ceiling" if obstacle_height_m is None else f"are {height_m:g} m high"
    title = f"{headline}\nif all obstacles {height_assumption}; timing {timing}"
    write_coverage_prediction_plot(prediction, target_m, title, out)

    for gnb_name in prediction.visibility:
        typer.echo(_format_gnb_visibility(prediction, gnb_name))
    for remark in _generate_map_remarks(prediction):
        typer.echo(remark)
    if any(gnb.position_std_m or gnb.yaw_std_rad for gnb in planned_site.gnbs.values()):
        typer.echo(
            "The errors include the uncertainty of each pose_in_map, by default that of a tape measure and a compass. "
            "train --map can reduce it: to plan for that, state position_std_m: 0.1 and yaw_std_deg: 0.3 in a copy "
            "of the site file."
        )
    median_sentence = ""
    if is_served.any():
        median_sentence = f" There, the median of the predicted p90 is {np.median(prediction.p90_m[is_served]):.2f} m."
    height_hint = " If they are lower, give --obstacle-height-m." if obstacle_height_m is None else ""
    typer.echo(
        f"{headline} and in line of sight of a gNB.{median_sentence}\n"
        f"A map has no heights: this assumes that all its obstacles {height_assumption}, and block the signal "
        f"completely.{height_hint}\n"
        "The errors apply to the tracker with a site model and a linear array of four antennas. They are not a bound: "
        "with unknown timing and no reference pose to train on, some simulated sites had errors up to three times "
        "as large.\n"
        f"Wrote {out}."
    )


def _format_gnb_visibility(prediction: "CoveragePrediction", gnb_name: str) -> str:
    """Format the LOS and NLOS fractions of the floor for `gnb_name`, with a hint if its pose looks wrong."""
    from nr_positioning.commissioning.coverage_prediction import Visibility

    visibility = prediction.visibility[gnb_name]
    los_fraction = prediction.compute_area_fraction(visibility == Visibility.LOS)
    nlos_fraction = prediction.compute_area_fraction(visibility == Visibility.NLOS)
    text = f"{gnb_name} has line of sight to {los_fraction:.0%} of the floor; {nlos_fraction:.0%} is blocked (NLOS)."
    if not prediction.is_on_map(gnb_name):
        return f"{text} It is outside the map: check its pose_in_map."
    if los_fraction == 0:
        return f"{text} Check its pose_in_map, and that it faces away from its wall."
    return text


def _generate_map_remarks(prediction: "CoveragePrediction") -> Iterator[str]:
    """Yield a sentence for each way in which the map of `prediction` can misrepresent the building."""
    hidden_fraction = prediction.compute_area_fraction(prediction.is_hidden_by_unknown)
    if hidden_fraction > MIN_HIDDEN_FRACTION:
        yield (
            f"Unknown (grey) cells count as obstacles, and they alone hide {hidden_fraction:.0%} of the floor. "
            "If they are open space, paint them white."
        )
    if prediction.exterior_area_m2:
        yield f"The {prediction.exterior_area_m2:.0f} m² of free cells around the building do not count as floor."
    if prediction.unenclosed_fraction > MAX_UNENCLOSED_FRACTION:
        yield (
            f"{prediction.unenclosed_fraction:.0%} of this floor lies outside the walls and reaches the image's edge. "
            "If that is outdoors, close the doors in the image, or paint it grey."
        )
