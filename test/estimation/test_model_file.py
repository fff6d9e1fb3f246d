"""Reading and writing model files: corrupt and foreign files, and interrupted writes."""

import json
import zipfile

import numpy as np
import pytest

from nr_positioning import Locator, Refusal
from nr_positioning.estimation.model.model_file import (
    DEFAULT_MODEL_PATH,
    MAX_UNCOMPRESSED_BYTES,
    check_model_path,
    load_model,
    save_model,
)


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "site.model"


def write_default_model_with_header(path, header):
    with np.load(DEFAULT_MODEL_PATH) as entries, path.open("wb") as file:
        np.savez(file, **dict(entries) | {"header": header})


def overwrite_random_bytes(content, seed):
    offset = np.random.default_rng(seed).integers(1000, len(content) // 4)
    return content[:offset] + b"\xa5" * 8 + content[offset + 8 :]


def test_default_model_is_smaller_than_5_mb():
    assert DEFAULT_MODEL_PATH.stat().st_size < 5e6


@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: b"text", id="text"),
        pytest.param(lambda content: content[: len(content) // 2], id="first_half"),
        pytest.param(lambda content: content[:-40], id="truncated_directory"),
        *(
            pytest.param(lambda content, seed=seed: overwrite_random_bytes(content, seed), id=f"overwritten_{seed}")
            for seed in range(4)
        ),
    ],
)
def test_corrupt_file_is_rejected_with_its_name(model_path, corrupt):
    model_path.write_bytes(corrupt(DEFAULT_MODEL_PATH.read_bytes()))

    with pytest.raises(Refusal, match=r"site\.model is corrupt"):
        load_model(model_path)


def test_newer_format_is_rejected(model_path):
    write_default_model_with_header(model_path, json.dumps({"format_version": 4}))

    with pytest.raises(Refusal, match="newer release"):
        load_model(model_path)


def test_pickled_entry_is_rejected(model_path):
    write_default_model_with_header(model_path, np.array([{}], object))

    with pytest.raises(Refusal, match="no model"):
        load_model(model_path)


def test_oversized_archive_is_rejected(model_path):
    with zipfile.ZipFile(model_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("header.npy", bytes(MAX_UNCOMPRESSED_BYTES + 1))

    with pytest.raises(Refusal, match="over 256 MB"):
        load_model(model_path)


def test_interrupted_save_preserves_previous_file(model_path, monkeypatch):
    def write_partially(file, **_):
        file.write(b"PK")
        raise KeyboardInterrupt

    model = load_model()
    save_model(model, model_path)
    monkeypatch.setattr(np, "savez_compressed", write_partially)

    with pytest.raises(KeyboardInterrupt):
        save_model(model, model_path)

    assert load_model(model_path).id == model.id
    assert list(model_path.parent.iterdir()) == [model_path]


def test_path_of_recording_is_rejected_as_model_output(tmp_path):
    recording_path = tmp_path / "recording.npz"
    np.savez(recording_path, csi=np.zeros(3))

    with pytest.raises(Refusal, match="not replaced"):
        check_model_path(recording_path)


def test_truncated_onnx_graph_is_rejected_before_any_fix(model_path):
    with np.load(DEFAULT_MODEL_PATH) as entries, model_path.open("wb") as file:
        np.savez(file, **dict(entries) | {"general1.onnx": entries["general1.onnx"][:1000]})

    with pytest.raises(Refusal, match="ONNX graph that is corrupt or cut short"):
        Locator.load(model_path)
