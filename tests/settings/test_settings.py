import pytest

import streamtrain as st
from streamtrain.settings.config_file import config_text, read_config
from streamtrain.settings.definitions import Settings
from streamtrain.settings.resolve import overridden

EXPECTED = Settings(
    batch_size=10,
    learning_rate=0.003,
    inputs=("a", "b"),
    memory="none",
    memory_limit=2 << 30,
    loss_weights={"a": 2},
)
YAML = (
    "batch-size: 010\nlearning_rate: 3e-3\ninputs: [a, b]\nmemory: None\nmemory_limit: "
    "2GiB\nloss_weights: {a: 2}\nseed:\n"
)
FILES = {
    "plain.yaml": YAML.encode(),
    "windows.yml": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.yaml": YAML.encode("utf-16"),
    "pasted.yaml": ("```yaml\n" + YAML.replace(": ", ":\xa0") + "```\n").encode(),
    "tabs.yaml": YAML.replace("[a, b]", "\n\t- a\n\t- b").encode(),
    "edited.json": b'// mine\n{"batch_size": 10, "learning_rate": 3e-3, /* both */ "inputs": ["a", "b",],\n'
    b'"memory": " none ", "memory_limit": "2GiB", "loss_weights": {"a": 2},\n}',
    "saved.yaml": config_text(EXPECTED.to_values()).encode(),
    "a.toml": b'batch_size=10\nlearning_rate=3e-3\ninputs=["a","b"]\n'
    b'memory="none"\nmemory_limit="2G"\nloss_weights=["a=2"]',
}


@pytest.mark.parametrize("name", FILES)
def test_config_files(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert Settings.from_values(read_config(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nepochs: 2", "epochs is set twice"),
        ("epoch: 1", "Did you mean epochs"),
        ("learning_rate: 0,001", "--learning-rate must be a number"),
        ("epochs: 1.5", "--epochs must be a whole number"),
        ("inputs: [a\nepochs: 1", "line 2"),
        (" \n", "it is empty"),
        ("format_version: 1\nsettings: 3", "one setting a line"),
        ("- a", "one setting a line"),
        ("epochs: 1\nupdates: 2", "not both"),
        ("memory_limit: lots", "a size such as"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(st.StreamtrainError, match=message):
        Settings.from_values(read_config(tmp_path / "bad.yaml"))


def test_quoted_text_is_left_alone(tmp_path):
    path = "s3://a/*b*/#c,]:\xa0d"
    (tmp_path / "a.json").write_text(f'{{"episodes_dir": "{path}"}} # where', encoding="utf-8")
    assert read_config(tmp_path / "a.json") == {"episodes_dir": path}


def test_a_flag_replaces_its_rival_from_the_file():
    assert overridden({"epochs": 3, "seed": 1}, {"updates": 7}) == {"seed": 1, "updates": 7}


def test_paths_in_a_config_file_may_use_environment_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", "/disk")
    monkeypatch.delenv("ABSENT", raising=False)
    (tmp_path / "a$DATA").mkdir()
    file = tmp_path / "settings.yaml"
    file.write_text("episodes_dir: [sim=$DATA/sim, a$DATA/real]\nrun_dir: ${DATA}1\ninputs: [$DATA]")
    assert read_config(file) == {
        "episodes_dir": ["sim=/disk/sim", "a$DATA/real"],
        "run_dir": "/disk1",
        "inputs": ["$DATA"],
    }
    file.write_text("run_dir: $ABSENT/run")
    with pytest.raises(st.StreamtrainError, match=r"run_dir uses \$ABSENT"):
        read_config(file)
