"""Parsing, error messages and serialization of the site file."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nr_positioning.core.errors import Refusal
from nr_positioning.core.site import Frames, Gnb, Robot, Site
from nr_positioning.site_file import dump_site, parse_site, read_site

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SITE_YAML = """\
gnbs:
  north:  # 10° down
    height_m: 3.2
    tilt_deg: 10
    pose_in_map: {x_m: 12.5, y_m: -4, yaw_deg: 90}
    delay_offset_ns: 1e2
robot:
  antenna_height_m: 1.5
  antenna_in_base: {x_m: 0.4, y_m: 0}
fleet:
  007: {namespace: /tug}
  no: {antenna_height_m: 2.1}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_in_si_units(tmp_path, encoding):
    path = tmp_path / "site.yaml"
    path.write_text(SITE_YAML, encoding, newline="\r\n")

    site = read_site(path)

    gnb = site.gnbs["north"]
    assert (gnb.height_m, gnb.tilt_rad, gnb.delay_offset_s) == pytest.approx((3.2, math.radians(10), 1e-7))
    assert gnb.pose_in_map == pytest.approx((12.5, -4, math.pi / 2))
    assert site.fleet == {"007": Robot(1.5, (0.4, 0), "/tug"), "no": Robot(2.1, (0.4, 0))}


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_message"),
    [
        pytest.param("3.2", "3,2", "line 3.*decimal point", id="decimal_comma"),
        pytest.param("12.5", "12,5", "decimal comma", id="decimal_comma_in_flow_mapping"),
        pytest.param("3.2", "320", "give it in metres", id="gnb_height_in_centimetres"),
        pytest.param("1.5", "45", "give it in metres", id="antenna_height_in_centimetres"),
        pytest.param("0.4", "40", "give it in metres", id="antenna_offset_in_centimetres"),
        pytest.param("3.2", "3.2 m", "plain number", id="unit_suffix"),
        pytest.param("3.2", ".nan", "plain number", id="nan"),
        pytest.param("tilt_deg", "tilt_rad", "did you mean tilt_deg", id="unknown_key"),
        pytest.param("tilt_deg", "height_m", "line 4.*given twice", id="duplicate_key"),
        pytest.param(", y_m: -4", "", "lacks y_m: give all of x_m, y_m$", id="missing_key"),
        pytest.param("yaw_deg: 90", "position_std_m: 15", "over 5: give it in metres", id="std_in_centimetres"),
        pytest.param("yaw_deg: 90", "yaw_deg: 90, yaw_std_deg: -1", "under 0", id="negative_std"),
        pytest.param("  north:  # 10° down\n", "", "gNB's name", id="missing_gnb_name"),
        pytest.param("007: {namespace: /tug}", "namespace: /tug", "line 11.*UE id", id="missing_ue_id"),
        pytest.param("north", "north_array", "without '_array'", id="array_frame_as_name"),
        pytest.param("north", "map", "used twice", id="duplicate_frame"),
        pytest.param("/tug", "/7 tug", "no ROS name", id="invalid_namespace"),
        pytest.param("    tilt", "\ttilt", "tabs", id="tab"),
        pytest.param("tilt_deg: 10", "tilt_deg: 91", "line 4.*over 90", id="out_of_range"),
        pytest.param("tilt_deg: 10", "calibrated: 2", "true or false", id="invalid_boolean"),
        pytest.param("3.2", "[3.2]", "line 3.*single value", id="list_for_scalar"),
        pytest.param(
            "{x_m: 0.4, y_m: 0}", "[0.4, 0]", "line 9.*`key: value` pairs.*: x_m, y_m$", id="list_for_mapping"
        ),
        pytest.param(SITE_YAML, "", "empty", id="empty_file"),
        pytest.param(SITE_YAML, "[" * 5000, "YAML", id="deep_nesting"),
        pytest.param(SITE_YAML, "#" * 300_000, "256 kB", id="oversized_file"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(valid_text, invalid_text, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        parse_site(SITE_YAML.replace(valid_text, invalid_text))


@pytest.mark.parametrize(
    ("keys", "expected_gnb"),
    [
        pytest.param(
            "yaw_deg: 0", Gnb(pose_in_map=(1, 2, 0), position_std_m=0.2, yaw_std_rad=math.radians(2.5)), id="unstated"
        ),
        pytest.param("yaw_deg: 0, position_std_m: 0, yaw_std_deg: 0", Gnb(pose_in_map=(1, 2, 0)), id="exact"),
        pytest.param("position_std_m: 0.05", Gnb(position_in_map=(1, 2), position_std_m=0.05), id="without_yaw"),
    ],
)
def test_pose_uncertainty_is_read_and_written(keys, expected_gnb):
    site = parse_site(f"gnbs: {{gnb: {{pose_in_map: {{x_m: 1, y_m: 2, {keys}}}}}}}")

    assert site.gnbs["gnb"] == expected_gnb
    assert parse_site(dump_site(site)) == site


def test_ceiling_mounting_and_unicode_minus_are_accepted():
    gnb = parse_site("gnbs: {ceiling: {tilt_deg: 90, roll_deg: −270}}").gnbs["ceiling"]

    assert (gnb.tilt_rad, gnb.roll_rad) == pytest.approx((math.pi / 2, -1.5 * math.pi))


def test_full_width_digits_are_accepted():
    assert parse_site("robot: {antenna_height_m: \uff11.\uff15}").robot.antenna_height_m == 1.5


def test_calibrated_is_written_only_if_true():
    calibrated_site = parse_site("gnbs: {north: {calibrated: true}}")

    assert "calibrated" not in dump_site(parse_site(SITE_YAML))
    assert parse_site(dump_site(calibrated_site)).gnbs["north"].is_calibrated


def test_import_does_not_load_pydantic():
    code = "import sys, nr_positioning.site_file; sys.exit('pydantic' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_angle_in_radians_logs_a_warning(caplog):
    parse_site(SITE_YAML.replace("90", "1.5708"))

    assert "looks like radians" in caplog.text


@pytest.mark.parametrize(
    "site",
    [
        pytest.param(Site(), id="empty"),
        pytest.param(Site.from_ue_height(-1.7), id="ue_below_gnb"),
        pytest.param(Site.from_ue_height(0.5), id="ue_above_gnb"),
        pytest.param(parse_site(SITE_YAML), id="all_sections"),
        pytest.param(Site(robot=Robot(1), fleet={"unmeasured": Robot()}), id="unknown_height_in_fleet"),
        pytest.param(
            Site(
                {"a": Gnb(np.float64(2), clock_offset_s=-1.8e9 + 0.001)}, Robot(1), {"1e3": Robot()}, Frames("r1/map")
            ),
            id="numpy_scalar_and_numeric_ue_id",
        ),
    ],
)
def test_dump_and_parse_round_trip(site):
    assert parse_site(dump_site(site)) == site


def test_corrupted_file_raises_only_refusal():
    rng = np.random.default_rng(0)
    rejected_count = 0
    for _ in range(300):
        characters = list(SITE_YAML)
        for index in rng.integers(len(characters), size=2):
            characters[index] = rng.choice(list(" \n:,{}[]&*!|>'\"-?#0e%\0"))
        try:
            site = parse_site("".join(characters))
        except Refusal:
            rejected_count += 1
        else:
            assert parse_site(dump_site(site)).fleet == site.fleet

    assert 150 < rejected_count < 300


def test_documented_examples_parse():
    markdown = "".join((DOCS_DIRECTORY / name).read_text() for name in ("site-file.md", "commissioning.md"))
    examples = re.findall(r"```yaml\n(.*?)```", markdown, re.DOTALL)

    assert [len(parse_site(example).gnbs) for example in examples] == [1, 2]
