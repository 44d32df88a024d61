import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.data.fields import FieldSpec
from streamtrain.data.metadata import metadata_of
from streamtrain.errors import StreamtrainWarning
from streamtrain.formats import LeRobotLoader
from streamtrain.formats.blend import blended
from streamtrain.planning.sources import open_source
from streamtrain.settings.definitions import Settings
from tests.episodes import InMemory, random_episodes
from tests.formats.lerobot_writers import edit_info, write_lerobot

JOINTS = ("pan", "lift", "grip")


class Declaring(InMemory):
    def __init__(self, metadata):
        super().__init__(random_episodes([4, 5]))
        self.given = metadata

    def declared_metadata(self):
        return self.given


def arm(names=JOINTS, rate=30, action=("vx", "vy")):
    units = {"observation": ["m" if name == "grip" else "rad" for name in names], "action": "m/s"}
    return st.Dataset(Declaring(st.Metadata(rate, {"observation": names, "action": action}, units)))


def test_the_spec_holds_names_and_units_but_compares_and_prints_without_them():
    dataset = arm()
    field = dataset.spec["observation"]
    assert (dataset.rate, field.names, field.units) == (30, JOINTS, ("rad", "rad", "m"))
    assert dataset.spec["action"].units == "m/s"
    plain = FieldSpec(field.shape, field.dtype)
    assert (field, hash(field), repr(field)) == (plain, hash(plain), repr(plain))
    assert st.Dataset(dataset.loader, ["observation"]).spec["observation"].names == JOINTS


def test_columns_without_fitting_names_are_numbered():
    found = metadata_of(arm().loader)
    assert found.has_names("observation", 3) and not found.has_names("observation", 2)
    assert found.column_names("observation", 2) == ("observation[0]", "observation[1]")
    assert found.column_names("reward", 1) == ("reward",)
    assert found.column_units("observation", 2) == ("", "")
    assert found.column_units("action", 2) == ("m/s", "m/s")


@pytest.mark.parametrize("odd", [0, -1, np.nan, np.inf, True, 10**400, [1, 2], {"a": 1}, ["", ""], None])
def test_odd_values_are_dropped(odd):
    assert st.Metadata(odd, {"a": odd, "twice": ["x", "x"]}, {"a": odd}) == st.Metadata()


def test_a_faulty_method_warns_and_leaves_the_episodes_usable():
    with pytest.warns(StreamtrainWarning, match=r"Declaring\.declared_metadata\(\).*not dict"):
        assert st.Dataset(Declaring({"rate": 30})).spec["action"].names == ()


def test_a_subclass_loses_the_names_of_a_field_whose_size_it_changes(tmp_path):
    class Wider(LeRobotLoader):
        def format(self, episode):
            episode["action"] = np.tile(episode["action"], 2)
            return episode

    write_lerobot(tmp_path)
    assert st.open_dataset(tmp_path).spec["action"].names == ("x", "y")
    dataset = st.Dataset(Wider(tmp_path))
    assert (dataset.rate, dataset.spec["action"].names) == (10, ())


def test_rate_fills_in_the_sources_without_one_and_leaves_the_given_dataset_alone():
    unknown = arm(rate=None)
    assert metadata_of(open_source(Settings(rate=5), unknown).loader).rate == 5
    assert unknown.rate is None
    assert open_source(Settings(), {"a": unknown, "b": arm()}).rate is None
    assert open_source(Settings(rate=30), {"a": unknown, "b": arm(rate=29.97)}).rate == 30
    assert open_source(Settings(rate=10), {"a": unknown, "b": arm()}).rate is None
    with pytest.warns(StreamtrainWarning, match="replaces the data's own 30 Hz"):
        assert open_source(Settings(rate=10), arm()).rate == 10


@pytest.mark.parametrize(
    ("text", "names", "units"),
    [
        ("observation", JOINTS, ("rad", "rad", "m")),
        ("observation[0:2]", ("pan", "lift"), "rad"),
        ("observation[-1],action", ("grip", "vx", "vy"), ("m", "m/s", "m/s")),
        ("observation[lift], vy", ("lift", "vy"), ("rad", "m/s")),
    ],
)
def test_defined_fields_keep_names_and_units(text, names, units):
    dataset = blended({"arm": arm()}, {"action": text})
    assert (dataset.spec["action"].names, dataset.spec["action"].units) == (names, units)
    assert metadata_of(dataset.loader).column_names("action", len(names)) == names
    assert dataset.rate == 30


def test_joined_columns_of_one_name_are_told_apart_and_unnamed_ones_are_numbered():
    spec = blended({"arm": arm(action=("pan", "lift"))}, {"both": "observation[0],action"}).spec
    assert spec["both"].names == ("observation[pan]", "action[pan]", "action[lift]")
    spec = blended({"arm": arm(action=())}, {"both": "grip,action", "observation": "action[0:1]"}).spec
    assert (spec["both"].names, spec["observation"].names) == (("grip", "action[0]", "action[1]"), ())


def test_each_source_looks_names_up_in_its_own_columns():
    sources = {"a": arm(), "b": arm(JOINTS[::-1])}
    dataset = blended(sources, {"ends": "pan,grip", "middle": "lift"})
    assert (dataset.spec["ends"].names, dataset.spec["observation"].names) == (("pan", "grip"), JOINTS)
    assert dataset.spec["action"].names == ("vx", "vy")
    stored = sources["a"][0]["observation"]
    np.testing.assert_array_equal(dataset["a/e0"]["ends"], stored[:, [0, 2]])
    np.testing.assert_array_equal(dataset["b/e0"]["ends"], stored[:, [2, 0]])
    assert dataset.loader.define == {"ends": "observation[0],observation[2]", "middle": "observation[1]"}


@pytest.mark.parametrize(
    ("action", "text", "message"),
    [
        (("vx", "vy"), "observation[lifts]", "unknown column 'lifts'. Did you mean lift"),
        (("pan", "vy"), "pan", r"Write observation\[pan\] or action\[pan\]"),
        ((), "action[vx]", "field 'action' has no names"),
        ((), "nothing", "unknown field 'nothing'"),
    ],
)
def test_a_wrong_column_name_is_explained(action, text, message):
    with pytest.raises(st.StreamtrainError, match=f"--define: .*{message}"):
        blended({"arm": arm(action=action)}, {"new": text})


def test_inspect_shows_them_with_control_characters_escaped(tmp_path, capsys):
    write_lerobot(tmp_path)
    edit_info(tmp_path, fps=None, features={"action": {"names": ["x\x1b[2J", "y"], "units": ["m", "rad"]}})
    arguments = ["inspect", "--episodes-dir", str(tmp_path), "--workers", "0"]
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert r"x\x1b[2J (m), y (rad)" in text and "0 to 0.5 s" in text and "10 Hz" in text  # measured
    assert main([*arguments, "--json", "--rate", "12.5"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rate"], found["fields"]["action"]["units"]) == (12.5, ["m", "rad"])
    assert found["fields"]["action"]["names"][1] == "y" and "names" not in found["fields"]["index"]
