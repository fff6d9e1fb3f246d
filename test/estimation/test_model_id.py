"""The model id changes with every value that affects a fix, and with nothing else."""

from dataclasses import fields, is_dataclass, replace
from enum import Enum
from pathlib import Path

import numpy as np
import pytest

from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.anchor_map import AnchorGrid, AnchorMap
from nr_positioning.estimation.model.aoa_bias_map import AoaBiasMap
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import DEFAULT_MODEL_PATH, load_model, save_model
from nr_positioning.estimation.model.monitor_profile import ArrayChange

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"


def generate_variants(value, name=""):
    """Yield (name, copy) pairs, in each of which one leaf of `value` differs, except the weights for training."""
    if isinstance(value, Radio):
        yield f"{name}.frequency_hz", replace(value, frequency_hz=value.frequency_hz + 1)
        yield f"{name}.antenna_position_m", replace(value, antenna_position_m=value.antenna_position_m * 1.001)
    elif is_dataclass(value):
        for field in fields(value):
            if field.name != "weights":
                for leaf_name, variant in generate_variants(getattr(value, field.name), f"{name}.{field.name}"):
                    yield leaf_name, replace(value, **{field.name: variant})
    elif isinstance(value, tuple):
        for index, element in enumerate(value):
            for leaf_name, variant in generate_variants(element, f"{name}[{index}]"):
                yield leaf_name, (*value[:index], variant, *value[index + 1 :])
    elif isinstance(value, frozenset):
        yield name, value ^ {ArrayChange.YAW}
    elif isinstance(value, Enum):
        yield name, next(member for member in type(value) if member is not value)
    elif isinstance(value, str | bytes):
        yield name, value * 2
    else:
        yield name, np.where(np.isfinite(value), value + 0.25, 1.0)[()]


def add_format_3_maps(gnb_model):
    anchor_map = AnchorMap(np.ones((1, 8)), np.ones((1, 1, 1)), np.ones((1, 1)), AnchorGrid(*range(7)))
    bias_map = AoaBiasMap(np.ones(2), np.ones((2, 3), np.float32))
    layers = tuple(replace(layer, anchor_map=anchor_map, aoa_bias_map=bias_map) for layer in gnb_model.height_layers)
    return replace(gnb_model, height_layers=layers)


def test_id_depends_on_every_field_of_every_gnb():
    model = Model.from_gnb_models(
        map(add_format_3_maps, load_model(RELEASED_DIRECTORY / "warehouse.model").gnb_models.values())
    )
    ids = {
        name: replace(model, gnb_models=model.gnb_models | {gnb: variant}).id
        for gnb, gnb_model in model.gnb_models.items()
        for name, variant in generate_variants(gnb_model, gnb)
    }

    assert {"west.calibration.chain_delay_s", "south.calibration.delay_offset_s"} <= ids.keys()
    assert [name for name, model_id in ids.items() if model.matches_id(model_id)] == []


def test_maps_of_format_3_survive_saving(tmp_path):
    gnb_models = load_model(RELEASED_DIRECTORY / "warehouse.model").gnb_models.values()
    model = Model.from_gnb_models(map(add_format_3_maps, gnb_models))

    save_model(model, tmp_path / "site.model")

    assert load_model(tmp_path / "site.model").id == model.id


def test_id_depends_on_range_of_pretrained_model():
    model = load_model()

    assert Model(replace(model.pretrained, max_range_m=20.0)).id != model.id


@pytest.mark.parametrize(
    "path",
    [DEFAULT_MODEL_PATH, RELEASED_DIRECTORY / "hall.model", RELEASED_DIRECTORY / "warehouse.model"],
    ids=lambda path: path.stem,
)
def test_id_survives_saving(path, tmp_path):
    model = load_model(path)

    save_model(model, tmp_path / "saved.model")

    assert load_model(tmp_path / "saved.model").id == model.id
