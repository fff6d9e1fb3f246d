"""The `inspect` command."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from nr_positioning.core.errors import ModelMismatchError
from nr_positioning.estimation.model.model import GnbModel, HeightLayer, Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.estimation.model.site_check import describe_site_mismatch
from nr_positioning.site_file import read_site


def inspect_model(
    model_file: Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")],
    site: Annotated[Path | None, typer.Option(help="Exit with status 1 unless this site file fits the model.")] = None,
) -> None:
    """Show a model's id, and its gNBs with their radios, heights, poses and origin."""
    from nr_positioning.estimation.direct_path.inference import check_networks

    model = load_model(model_file)
    check_networks(model)
    typer.echo("\n".join(_describe_model(model)))
    if site is None:
        return
    configuration = read_site(site)
    unlisted_names = [name for name in model.gnb_models if name not in configuration.gnbs]
    untrained_names = [name for name in configuration.gnbs if model.gnb_models and name not in model.gnb_models]
    if untrained_names:
        raise ModelMismatchError(f"the site file lists gNBs that the model lacks: {', '.join(untrained_names)}")
    if mismatch := describe_site_mismatch(model, configuration):
        raise ModelMismatchError(mismatch)
    remark = f" It does not list {', '.join(unlisted_names)}." if unlisted_names else ""
    typer.echo(f"\nThe site file {site} fits the model.{remark}")


def _describe_model(model: Model) -> Iterator[str]:
    """Yield the lines that describe `model`."""
    if not model.gnb_models:
        yield f"Model {model.id}: pretrained on simulated channels, for no particular site."
        yield f"  radio:    {model.pretrained.radio or 'any'}"
        yield f"  range:    up to {model.pretrained.max_range_m:.0f} m"
        return
    yield f"Model {model.id}: a site model for {', '.join(model.gnb_models)}."
    if model.excluded_gnbs:
        yield f"Training left out {', '.join(model.excluded_gnbs)}, whose fixes are invalid."
    for name, gnb_model in model.gnb_models.items():
        yield f"\ngNB {name}"
        yield from _describe_gnb(gnb_model, model.origins.get(name))


def _describe_gnb(model: GnbModel, origin: GnbOrigin | None) -> Iterator[str]:
    """Yield the lines that describe the gNB of `model`. `origin` is None in the models of earlier releases."""
    mounting = model.height_layers[0].mounting
    height_m = origin.height_m if origin else None
    height = "" if height_m is None else f"{height_m:g} m high, "
    yield f"  radio:    {model.radio}"
    yield f"  timing:   {model.timing}, up to {model.max_range_m:.0f} m"
    yield f"  mounting: {height}tilt {math.degrees(mounting.tilt_rad):g}°, roll {math.degrees(mounting.roll_rad):g}°"
    if origin and origin.pose_in_map:
        x_m, y_m, yaw_rad = origin.pose_in_map
        yield (
            f"  pose:     x {x_m:.2f} m, y {y_m:.2f} m (±{origin.position_std_m:.2f} m), "
            f"yaw {math.degrees(yaw_rad):.1f}° (±{math.degrees(origin.yaw_std_rad):.1f}°) in the map"
        )
    else:
        yield "  pose:     not stored"
    for layer in model.height_layers:
        yield f"  antenna:  {_describe_layer(layer, height_m)}"
    for sentence in origin.history if origin else ["not stored"]:
        yield f"  origin:   {sentence}"


def _describe_layer(layer: HeightLayer, gnb_height_m: float | None) -> str:
    """Describe the antenna height of `layer` under a gNB at `gnb_height_m`, and its training data."""
    ue_z_m = layer.mounting.ue_z_m
    height = f"{ue_z_m:+.2f} m from the gNB's height" if gnb_height_m is None else f"{gnb_height_m + ue_z_m:.2f} m high"
    angles_rad = layer.coverage.covered_angles_rad
    ranges_m = layer.coverage.covered_ranges_m
    area = "no covered area"
    if len(angles_rad):
        area = (
            f"covered from {math.degrees(angles_rad[0]):.0f}° to {math.degrees(angles_rad[-1]):.0f}° "
            f"and from {ranges_m[0]:.0f} to {ranges_m[-1]:.0f} m"
        )
    sample_count = len(layer.fingerprints.position_m) if layer.fingerprints else 0
    anchor_count = len(layer.anchor_map.anchors) if layer.anchor_map else 0
    maps = f"{sample_count} samples in the multipath map, and {anchor_count} virtual anchors"
    return f"{height}; {area}; {maps}; {'an' if layer.aoa_bias_map else 'no'} AoA bias map"
