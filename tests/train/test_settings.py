import sys

import pytest

from equipact.errors import InputError, MissingExtraError
from equipact.train.recipes import RECIPES, find_recipe
from equipact.train.settings import Request, check_paths
from tests.train.samples import write_molecules

CLEAN = 'recipe = "property"\ndata = "mes données/a.xyz"\nmodel = "tfn"\nbatch_size = 7\n'


def config_of(tmp_path, text, name="run.toml", preset=None, **overrides):
    (tmp_path / name).write_bytes(text.encode())
    return Request.read(tmp_path / name, None).config(preset, overrides, None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.toml", CLEAN),
        ("my run.TOML", "\ufeff" + CLEAN.replace("\n", " \r\n") + "\r\n"),
        ("run.toml", CLEAN.replace("batch_size", "Batch-Size").replace("recipe", "RECIPE")),
        ("run.toml", CLEAN.replace("tfn", "TFN").replace("property", "Property")),
        ("run.toml", CLEAN.replace("7", '"7"')),
    ],
    ids=range(5),
)
def test_a_file_as_people_save_it(tmp_path, name, text):
    config = config_of(tmp_path, text, name)
    assert config.data == tmp_path.resolve() / "mes données" / "a.xyz"
    assert (config.model, config.features, config.batch_size) == ("tfn", 16, 7)


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    config = config_of(tmp_path, CLEAN + 'preset = "paper"\nlr = 0.5\n', lr="0.25", steps=9)
    assert (config.layers, config.batch_size, config.lr) == (7, 7, 0.25)
    assert (config.epochs, config.steps) == (None, 9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "epoch = 3", "no setting 'epoch'. Did you mean 'epochs'"),
        (CLEAN + "epochs = 3\nsteps = 3", "not both"),
        (CLEAN + "epochs = true", "not a switch"),
        (CLEAN + "lr = nan", "'lr' cannot be nan"),
        (CLEAN + "features = 100000", "the limit is 2048"),
        (CLEAN + "batch-size = 8", "sets batch_size twice"),
        (CLEAN + 'preset = "papers"', "Did you mean 'paper'"),
        ("[train]\n" + CLEAN, r"Remove the line \[train\]"),
        (CLEAN.replace("/", "\\"), "forward slashes"),
        (CLEAN.replace("/a", "\\test"), "write / between folders"),
        (CLEAN.replace("property", "proprety"), "Did you mean 'property'"),
        ('recipe = "qm9"', "--data is required"),
        (CLEAN + 'test = ""', "'test' is empty"),
        ("lr = 1", "needs a line recipe"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 1_000_001, "limited to 1,000,000 bytes"),
    ],
    ids=range(16),
)
def test_a_faulty_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        check_paths(config_of(tmp_path, text))


@pytest.mark.parametrize("name", RECIPES)
def test_every_preset_is_valid_and_every_setting_has_help(tmp_path, name):
    recipe = find_recipe(name)
    fields = recipe.config_type.model_fields
    data = write_molecules(tmp_path / "a.xyz", 2)
    required = {key: data for key, field in fields.items() if field.is_required()}
    for preset in [None, *recipe.config_type.presets]:
        config = Request.read(name, None).config(preset, required, None)
        assert recipe.config_type.from_layers(config.model_dump(mode="json")) == config
    assert [key for key in fields if not recipe.config_type.describe(key)] == []


def test_settings_in_another_format_are_refused_as_such(tmp_path):
    with pytest.raises(InputError, match=r"file of settings, which ends in \.toml"):
        config_of(tmp_path, '{"recipe": "nbody"}', "run.json")


@pytest.mark.parametrize(
    ("name", "preset", "settings", "extras"),
    [
        ("forces", None, {}, "train,atoms"),
        ("nbody", None, {}, "train"),
        ("classify", None, {"data": "photos"}, "train"),
        ("rotated-digits", None, {}, "train,vision"),
        ("star", "stl10", {"data": "photos"}, "train,vision"),
    ],
)
def test_one_message_names_every_missing_extra(monkeypatch, name, preset, settings, extras):
    find_recipe(name)
    for module in ("lightning_fabric", "ase", "torchvision"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"pip install 'equipact\[{extras}\]'"):
        Request.read(name, None).config(preset, settings, None)
