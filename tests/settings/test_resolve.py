import re
import shutil
from pathlib import Path

import pytest

import streamtrain as st
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import Role
from streamtrain.settings.resolve import resolve
from tests.episodes import run_script


def test_the_first_source_wins_and_is_recorded():
    resolved = resolve(
        Settings,
        given={"units": 1, "layers": None},
        inherited={"units": 2, "layers": 2},
        recipe={"units": 3, "layers": 3, "warmup": 3},
        defaults={"units": 4, "layers": 4, "warmup": 4, "seed": 4},
    )
    names = ("units", "layers", "warmup", "seed", "id_size")
    assert [(getattr(resolved.settings, name), resolved.origin[name]) for name in names] == [
        (1, "given"),
        (2, "inherited"),
        (3, "recipe"),
        (4, "default"),
        (8, "default"),
    ]


def test_the_recipe_never_overrides_a_given_value_even_one_equal_to_the_default():
    resolved = resolve(Settings, {"units": Settings().units}, recipe={"units": 7})
    assert (resolved.settings.units, resolved.origin["units"]) == (Settings().units, "given")


def test_a_given_value_drops_the_setting_that_it_excludes():
    resolved = resolve(Settings, {"epochs": 3}, recipe={"updates": 100})
    assert (resolved.settings.epochs, resolved.settings.updates) == (3, None)
    assert resolved.origin["updates"] == "default"


@pytest.mark.parametrize("stored", [{"chunk": None}, {}])
def test_a_stored_run_keeps_a_setting_unset(stored):
    resolved = resolve(Settings, {}, stored, recipe={"chunk": 16}, defaults={"chunk": 4})
    assert (resolved.settings.chunk, resolved.origin["chunk"]) == (None, "stored")


def test_placement_is_never_taken_from_another_run():
    earlier = {"cpu_only": True, "distribute": "slurm", "workers": 3}
    for resolved in (resolve(Settings, {}, stored=earlier), resolve(Settings, {}, inherited=earlier)):
        settings = resolved.settings
        assert (settings.cpu_only, settings.distribute, settings.workers) == (False, "auto", 3)


def test_every_setting_that_builds_the_network_is_fixed_on_resume():
    """A resumed run loads its stored network, so another value would be recorded but have no effect."""
    source = " ".join(file.read_text() for file in (Path(st.__file__).parent / "models").rglob("*.py"))
    read = set(re.findall(r"settings\.(\w+)", source)) & set(Settings.names())
    assert "units" in read and read - set(Settings.names(Role.NETWORK)) == set()


TOY = """
    toy: int = option(5, _TRAINING, "N", legacy=1, commands=TRAINING, help="a toy")
    toy_width: int = option(5, _MODEL, "N", legacy=1, role=NETWORK, help="a toy")
    toy_hint: int = option(5, _MODEL, "N", role=FREE, help="a toy")
    # fmt: on
"""
USE_THE_TOY = """
import contextlib, io, pathlib, pytest
import streamtrain as st
from streamtrain.cli.main import main, parser_of
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings

def resume(*flags):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        main(["fit", "--resume", "--run-dir", "run", *flags])
    return text.getvalue()

assert (Settings().toy, RunFolder.open("run").settings.toy) == (5, 1)
assert ["--toy " in parser_of(name).format_help() for name in ("fit", "ppo", "export")] == [True, True, False]
assert "already finished" in resume() and "already finished" in resume("--toy-hint", "2")
assert "--toy was 1, now 2\\nTo " in resume("--toy", "2")
assert "already finished" in resume("--toy", "2", "--allow-changes")
assert "cannot change" in resume("--toy-width", "2", "--allow-changes")
pathlib.Path("toy.yaml").write_text("toy: 3")
assert "--toy was 1, now 3" in resume("--config", "toy.yaml")
with pytest.raises(st.StreamtrainError, match="--toy was 1, now 4"):
    st.Trainer(run_dir="run", resume=True, toy=4).fit()
"""


def test_one_new_option_gives_the_keyword_the_flag_the_config_key_and_the_resume_rule(tmp_path):
    """The options are added to a copy of the package, which then resumes a run that lacks them."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1", tmp_path, dirs_exist_ok=True)
    definitions = (
        shutil.copytree(Path(st.__file__).parent, tmp_path / "streamtrain") / "settings/definitions.py"
    )
    definitions.write_text(definitions.read_text().replace("\n    # fmt: on\n", TOY))
    result = run_script(tmp_path, USE_THE_TOY)
    assert result.returncode == 0, result.stderr
