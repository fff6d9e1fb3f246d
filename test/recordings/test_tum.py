"""TUM trajectory files as the reference."""

import numpy as np
import pytest
import user_bags as bags

from nr_positioning.core.errors import Refusal

STAMP_NS = np.array(bags.generate_stamps(40))


def format_tum(unit_ns=1e9, separator=" ", line_end="\n"):
    """Return the circular trajectory as TUM text, with stamps in units of `unit_ns`."""
    lines = (
        separator.join([f"{sample.stamp_ns / unit_ns:.6f}", *map(str, (*sample.position_m, *sample.quaternion))])
        for sample in bags.compute_sensor_samples()
    )
    return "".join(line + line_end for line in lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        pytest.param(format_tum(), id="plain"),
        pytest.param("# truth\n\n" + format_tum(separator="\t"), id="comment_and_tabs"),
        pytest.param("\ufefft,x,y,z,qx,qy,qz,qw\r\n" + format_tum(separator=",", line_end="\r\n"), id="windows_csv"),
        pytest.param('# exported\n"t";"x";"y";"z";"qx";"qy";"qz";"qw"\n' + format_tum(separator=";"), id="semicolons"),
        pytest.param("%time x y z qx qy qz qw\n" + format_tum(), id="matlab_header"),
    ],
)
def test_tum_file_replaces_recorded_reference(open_bag, tmp_path, text, encoding):
    (tmp_path / "truth").write_bytes(text.encode(encoding))
    amcl = bags.create_pose_entries("/amcl_pose", "map", pose_function=lambda _: np.ones(3))

    reference = open_bag(amcl, reference=str(tmp_path / "truth")).reference

    np.testing.assert_allclose(reference.interpolate_pose(STAMP_NS), bags.compute_circle_poses(STAMP_NS), atol=1e-9)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        pytest.param("", "holds no poses", id="empty"),
        pytest.param(format_tum() + "1 2 3\n", "line 41", id="short_last_line"),
        pytest.param(".5 1 2\n" + format_tum(), "line 1", id="short_first_line"),
        pytest.param(format_tum(unit_ns=1e6), "milliseconds", id="stamps_in_ms"),
        pytest.param(format_tum(unit_ns=1), "nanoseconds", id="stamps_in_ns"),
    ],
)
def test_invalid_tum_file_is_rejected(open_bag, tmp_path, text, expected_message):
    (tmp_path / "truth.tum").write_text(text)
    with pytest.raises(Refusal, match=expected_message):
        open_bag(reference=str(tmp_path / "truth.tum"))


def test_missing_tum_file_is_rejected(open_bag, tmp_path):
    with pytest.raises(Refusal, match="no such file"):
        open_bag(reference=str(tmp_path / "truth.tum"))
