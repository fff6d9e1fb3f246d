"""The output files of `evaluate`: report.html, metrics.json, drive.png and TUM trajectories."""

import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.errors import OutputError
from nr_positioning.core.messages import Setting
from nr_positioning.evaluation.acceptance import AcceptanceResult
from nr_positioning.evaluation.evaluation import Evaluation
from nr_positioning.evaluation.gnb_evaluation import GnbEvaluation
from nr_positioning.evaluation.metrics import compute_metrics
from nr_positioning.evaluation.report.findings import format_summary
from nr_positioning.evaluation.report.html_page import render_html_report
from nr_positioning.evaluation.report.plots import maps
from nr_positioning.evaluation.report.plots.common import render_png

REPORT_FILENAME = "report.html"
METRICS_FILENAME = "metrics.json"
TRAJECTORY_PLOT_FILENAME = "drive.png"
METRIC_DECIMAL_COUNT = 4  # Of the numbers in metrics.json. Assumed.
NS_PER_S = 10**9


def find_previous_report_files(output_directory: Path) -> list[Path]:
    """Return the files that an earlier evaluation wrote to `output_directory`, as its metrics.json lists them.

    Raise `Refusal` if the directory is a file or a bag, or if a report could overwrite any other file in it.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise OutputError(
            f"{output_directory} is a file: give ", Setting.OUTPUT_PATH, " a directory", path=output_directory
        )
    if (output_directory / "metadata.yaml").exists():
        raise OutputError(
            f"{output_directory} is a bag: give ", Setting.OUTPUT_PATH, " another directory", path=output_directory
        )
    try:
        filenames = json.loads((output_directory / METRICS_FILENAME).read_bytes())["report_files"]
        previous_files = [output_directory / Path(filename).name for filename in filenames]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        previous_files = []

    fixed_paths = [output_directory / name for name in (REPORT_FILENAME, METRICS_FILENAME, TRAJECTORY_PLOT_FILENAME)]
    for path in (*fixed_paths, *output_directory.glob("*.tum")):
        if path.exists() and path not in previous_files:
            raise OutputError(
                f"{path} exists, and is not from an earlier evaluation: give ",
                Setting.OUTPUT_PATH,
                " another directory",
                path=path,
            )
    return previous_files


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects this package's distinct log messages, and print each of them once to stderr."""
    messages: list[str] = []

    def store_if_new(record: logging.LogRecord) -> bool:
        """Append the message of `record` to `messages` unless it is a duplicate. Return whether to log it."""
        if record.getMessage() in messages:
            return False
        messages.append(record.getMessage())
        return True

    logger = logging.getLogger("nr_positioning")
    handler = logging.StreamHandler()
    handler.addFilter(store_if_new)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def write_report(
    evaluation: Evaluation,
    title: str,
    output_directory: Path,
    warnings: Sequence[str] = (),
    acceptance: AcceptanceResult | None = None,
    floor_plan: maps.FloorPlan | None = None,
) -> None:
    """Write all the files of `evaluation` to `output_directory`, and delete the remaining ones of an earlier report.

    The HTML page shows `title` and the `warnings` from reading the recording. The result of an `acceptance` test is
    included, and the top views are drawn on `floor_plan`.
    """
    contents: dict[str, bytes] = {}
    if evaluation.ground_truth.has_positions:
        contents[TRAJECTORY_PLOT_FILENAME] = render_png(maps.plot_trajectory(evaluation, floor_plan))
        contents |= _encode_tum_files(evaluation)
    page = render_html_report(
        evaluation, title, contents.get(TRAJECTORY_PLOT_FILENAME), warnings, acceptance, floor_plan
    )
    contents[REPORT_FILENAME] = page.encode(errors="replace")
    # metrics.json is written first, so that it lists the other files even if the command is interrupted.
    metrics_json = _format_metrics_json(evaluation, acceptance, [METRICS_FILENAME, *contents])
    contents = {METRICS_FILENAME: metrics_json.encode(), **contents}

    for previous_file in find_previous_report_files(output_directory):
        if previous_file.name not in contents:
            previous_file.unlink(missing_ok=True)
    for filename, content in contents.items():
        with write_atomically(output_directory / filename) as temporary_path:
            temporary_path.write_bytes(content)


def _format_metrics_json(evaluation: Evaluation, acceptance: AcceptanceResult | None, filenames: list[str]) -> str:
    """Format the metrics of `evaluation`, its `acceptance` test and the report's `filenames` as metrics.json.

    JSON has no NaN or infinity. NaN becomes null, and infinity becomes 1e999, which parsers read as infinity.
    """
    source = evaluation.ground_truth_source
    metrics_by_method = {name: _round_metrics(metrics) for name, metrics in evaluation.compute_method_metrics().items()}
    document = {
        "verdict": format_summary(evaluation, acceptance),
        **metrics_by_method[evaluation.primary_method],
        "acceptance": acceptance and {"passed": acceptance.has_passed, **_round_metrics(acceptance.compute_metrics())},
        "measure": source.metric_kind if source else None,
        "against": source.value if source else None,
        "method": evaluation.primary_method,
        "model_id": evaluation.model_id,
        "snapshots": len(evaluation.stamp_ns),
        "scored": int(evaluation.ground_truth.is_known.sum()),
        "methods": {
            name: {**metrics_by_method[name], "withheld": estimates.invalid_counts}
            for name, estimates in evaluation.estimates_by_method.items()
        },
        "gnbs": {gnb.name: _compute_gnb_metrics(gnb) for gnb in evaluation.gnb_evaluations},
        "report_files": filenames,
    }
    return re.sub(r"Infinity(?=,?$)", "1e999", json.dumps(document, indent=2), flags=re.MULTILINE) + "\n"


def _compute_gnb_metrics(gnb: GnbEvaluation) -> dict[str, object]:
    """Compute the entry of `gnb` under the key `gnbs` of metrics.json."""
    channel_samples = gnb.link_statistics.channel_samples
    return {
        **_round_metrics(compute_metrics(gnb.estimates, gnb.ground_truth)),
        "withheld": gnb.estimates.invalid_counts,
        "dead_antennas": channel_samples.find_inactive_antennas() if channel_samples else [],
    }


def _round_metrics(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Round `metrics` for metrics.json, and replace NaN, which JSON lacks, by None."""
    return {key: None if math.isnan(value) else round(value, METRIC_DECIMAL_COUNT) for key, value in metrics.items()}


def _encode_tum_files(evaluation: Evaluation) -> dict[str, bytes]:
    """Encode the ground truth and each method's valid fixes of `evaluation` as TUM files, keyed by filename.

    TUM is the trajectory format of the evo tool, with `time x y z qx qy qz qw` on each line. All files are in the first
    gNB's frame and use the snapshots' stamps, so that evo associates exactly the pairs that were scored.
    """
    stamp_ns = evaluation.stamp_ns
    is_known = evaluation.ground_truth.is_known
    ground_truth_filename = "fitted_drive.tum" if evaluation.has_fitted_ground_truth else "truth.tum"
    contents = {ground_truth_filename: _encode_tum(stamp_ns[is_known], evaluation.ground_truth.position_m[is_known])}
    for name, estimates in evaluation.estimates_by_method.items():
        stem = re.sub(r"[^\w-]", "_", f"topic{name}" if "/" in name else name)
        is_scored = estimates.is_valid & is_known
        contents[f"{stem}.tum"] = _encode_tum(stamp_ns[is_scored], estimates.position_m[is_scored])
    return contents


def _encode_tum(stamps_ns: IntArray, positions_m: FloatArray) -> bytes:
    """Encode the finite `positions_m`, [n, 2], at `stamps_ns` as TUM lines with z = 0 and the identity rotation."""
    lines = (
        f"{stamp_ns // NS_PER_S}.{stamp_ns % NS_PER_S:09d} {x_m:.6f} {y_m:.6f} 0 0 0 0 1\n"
        for stamp_ns, (x_m, y_m) in zip(stamps_ns.tolist(), positions_m.tolist(), strict=True)
        if math.isfinite(x_m)
    )
    return "".join(lines).encode()
