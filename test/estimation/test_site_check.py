"""A model's origin, its comparison with a site file, and the `inspect` command."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nr_positioning.cli.main import app
from nr_positioning.core.site import Robot
from nr_positioning.estimation.model.model_file import DEFAULT_MODEL_PATH, load_model, save_model
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.estimation.model.site_check import describe_site_mismatch, has_gnb_mismatch
from nr_positioning.site_file import read_site

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
SITE_PATH = RELEASED_DIRECTORY / "warehouse_site.yaml"
SITE = read_site(SITE_PATH)
ORIGIN = GnbOrigin(("trained on a test run",), 6.0, (0.5, 10.0, 0.0), position_std_m=0.04, yaw_std_rad=0.004)


@pytest.fixture(scope="module")
def model():
    return replace(load_model(RELEASED_DIRECTORY / "warehouse.model"), origins={"west": ORIGIN})


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


@pytest.mark.parametrize(
    ("changes", "expected_clause"),
    [
        pytest.param({"height_m": 5.9}, "the height_m of 'west' is 5.9, and was 6", id="height"),
        pytest.param({"tilt_rad": 0.0}, "the tilt_deg of 'west' is 0, and was 8", id="tilt"),
        pytest.param({"roll_rad": 0.0}, "the roll_deg of 'west' is 0, and was 3", id="roll"),
        pytest.param({"pose_in_map": (0.7, 10.0, 0.0)}, "differs by 0.20 m and 0.0°", id="position"),
        pytest.param({"pose_in_map": (0.5, 10.0, math.radians(2))}, "differs by 0.00 m and 2.0°", id="yaw"),
    ],
)
def test_changed_gnb_is_named(model, changes, expected_clause):
    site = replace(SITE, gnbs=SITE.gnbs | {"west": replace(SITE.gnbs["west"], **changes)})

    assert expected_clause in describe_site_mismatch(model, site)
    assert has_gnb_mismatch(model, site)


def test_stored_model_of_a_panel_with_upright_rows_is_reported(model):
    west = model.gnb_models["west"]
    layer = replace(west.height_layers[0], mounting=replace(west.height_layers[0].mounting, roll_rad=math.pi / 2))
    rolled_model = replace(model, gnb_models={"west": replace(west, height_layers=(layer,))})

    assert "at gNB west, the array's rows are over 60° from level" in describe_site_mismatch(rolled_model, SITE)
    assert "the roll_deg of 'west'" in describe_site_mismatch(rolled_model, SITE)
    assert has_gnb_mismatch(rolled_model, SITE)


def test_pose_within_its_uncertainty_fits(model):
    site = replace(SITE, gnbs={"west": replace(SITE.gnbs["west"], pose_in_map=(0.56, 10.0, math.tau + 0.006))})

    assert describe_site_mismatch(model, site) == ""


def test_untrained_antenna_height_is_named_only_for_its_robot(model):
    site = replace(SITE, fleet={"tug": Robot(0.7), "lift": Robot(2.1)})

    assert "not trained for the antenna of 'lift' at 2.1 m" in describe_site_mismatch(model, site)
    assert describe_site_mismatch(model, site, ["tug"]) == ""
    assert not has_gnb_mismatch(model, site)


def test_origin_is_stored_and_shown_but_keeps_the_id(model, tmp_path):
    save_model(model, tmp_path / "site.model")

    result = run_inspect(tmp_path / "site.model", "--site", SITE_PATH)

    assert load_model(tmp_path / "site.model").origins == {"west": ORIGIN}
    west_text, south_text = result.output.split("gNB south")
    assert load_model(RELEASED_DIRECTORY / "warehouse.model").id in west_text
    for text in ("8 antennas", "6 m high, tilt 8°", "x 0.50 m, y 10.00 m", "0.60 m high", "trained on a test run"):
        assert text in west_text
    assert "origin:   not stored" in south_text
    assert "fits the model" in south_text


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [(DEFAULT_MODEL_PATH, "for no particular site"), (RELEASED_DIRECTORY / "hall.model", "0 samples")],
    ids=["default", "format_1"],
)
def test_model_without_multipath_map_is_shown(path, expected_text):
    assert expected_text in run_inspect(path).output
