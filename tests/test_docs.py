"""The manual's commands and code are run as they stand, page by page, on a few small episodes."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import streamtrain as st
from streamtrain.cli.flags import given_settings
from streamtrain.cli.main import main, parser_of
from streamtrain.settings.config_file import read_config
from streamtrain.settings.definitions import Settings
from tests.episodes import write_npz
from tests.formats.writers import write_aloha, write_rlbench, write_robomimic

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PLACEHOLDERS = {
    "YOUR_GYMNASIUM_ID": "CartPole-v1",
    "ID": "CartPole-v1",
    "Harder-v0": "CartPole-v1",
    "RUN": "runs/reach",
    "hf://timm/resnet18.a1_in1k": "encoder.keras",
    "/shared/reach": "mirror",
}
SMALL = {"units": 4, "dense": 4, "workers": 0}
ACTING = "--steps 60 --rollout-episodes 1 --rollout-at 0 --workers 0 --horizon 20"
SHORTENED = {
    "fit": "--quick --workers 0 --videos 0",
    "rollout": "--episodes 2 --workers 0",
    "collect": "--episodes 3 --workers 0",
    "dagger": f"{ACTING} --round-updates 2",
    "ppo": ACTING,
    "dqn": ACTING,
}
FILES = {
    "expert.py": "def act(observation): return int(observation[2] > 0)",
    "guide.py": "def act(observation): return None",
    "file.py": "import gymnasium\ndef make_env(render_mode=None): return gymnasium.make('CartPole-v1')",
    "mine.py": "from streamtrain.formats import open_loader\ndef MyLoader(): return open_loader('demos')",
}


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def commands(text):
    """Those of streamtrain, without the parts in brackets, which are optional."""
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r" \[--[^]]*\]", "", line), comments=True)
        if "streamtrain" in words and words[0] in ("streamtrain", "srun"):
            yield [PLACEHOLDERS.get(word, word) for word in words[words.index("streamtrain") + 1 :]]


def assert_accepted(command):
    Settings.from_values(given_settings(parser_of(command[0]).parse(command[1:])))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere_and_all_code_parses(name, tmp_path):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for language, text in blocks(page):
        if language == "python":
            compile(text, name, "exec")
        elif language == "yaml":
            (tmp_path / "config.yaml").write_text(text)
            Settings.from_values(read_config(tmp_path / "config.yaml"))
        elif language == "sh":
            for command in commands(text):
                assert_accepted(command)


def test_the_job_files_hold_commands_that_fit_accepts():
    job, policy = yaml.safe_load_all((ROOT / "examples" / "tfjob.yaml").read_text())
    pod = job["spec"]["tfReplicaSpecs"]["Worker"]["template"]
    assert policy["spec"]["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    (command,) = commands((ROOT / "examples" / "slurm.sbatch").read_text())
    for words in (command, pod["spec"]["containers"][0]["command"][1:]):
        assert_accepted(words)


def episodes(**shapes):
    """An `action` of no shape is CartPole's, and a field of three axes is a camera."""
    rng = np.random.default_rng(0)

    def rows(shape):
        if len(shape) == 3:
            return rng.integers(256, size=(20, *shape), dtype=np.uint8)
        return rng.normal(size=(20, *shape)).astype(np.float32) if shape else np.arange(20) % 2

    return [{name.replace("__", "/"): rows(shape) for name, shape in shapes.items()} for _ in range(6)]


CARTPOLE = {"observation": (4,), "action": ()}
ARM = {"state": (8,), "obs__eef_pos": (3,), "obs__camera": (16, 16, 3), "action": (2,)}
# The datasets that a page speaks of, and the one behind `runs/reach` if the page takes that for granted.
NEEDS = {
    "README": ({"my_demos": CARTPOLE}, None),
    "deployment": ({"demos": CARTPOLE}, "demos"),
    "formats": ({}, None),
    "inspect": ({"demos": ARM}, None),
    "loaders": ({}, None),
    "models": ({"demos": ARM, "poles": CARTPOLE}, "poles"),
    "online": ({}, None),
    "reliability": ({"demos": CARTPOLE}, None),
    "rollouts": ({"demos": CARTPOLE}, "demos"),
    "sampling": (
        {
            "sim": {"state": (8,), "action": (2,)},
            "lab/day3": {"qpos": (9,), "gripper": (1,), "command": (2,)},
        },
        None,
    ),
    "scaling": ({"demos": CARTPOLE}, None),
    "training": ({"demos": ARM | {"actions": (2,)}, "other": ARM | {"actions": (2,)}}, "demos"),
}


def names_taken_for_granted():
    import gymnasium

    step = np.zeros(4, np.float32)
    return {
        "st": st,
        **dict.fromkeys(("x", "observation", "next_observation"), step),
        **{"action": 0, "reward": 1.0, "terminated": True, "truncated": False},
        **{"observations": np.zeros((3, 4), np.float32), "actions": np.zeros(3, int)},
        "make_env": lambda: gymnasium.make("CartPole-v1"),
        "MyLoader": lambda: st.open_dataset("sim").loader,
    }


@pytest.mark.long
@pytest.mark.parametrize("name", NEEDS)
def test_the_page_runs(name, tmp_path, monkeypatch, capsys):
    import streamtrain.models  # noqa: F401, I001
    import keras

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    datasets, trained_on = NEEDS[name]
    for folder, shapes in datasets.items():
        write_npz(tmp_path / folder, episodes(**shapes))
    if name == "formats":
        write_robomimic(tmp_path / "lift.hdf5")
        (tmp_path / "demos").mkdir()
        write_aloha(tmp_path / "demos" / "episode_0.hdf5")
        write_rlbench(tmp_path / "tasks")
    for file, source in FILES.items():
        (tmp_path / file).write_text(source)
    keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(2, 3, 4)]).save("encoder.keras")
    if trained_on:
        env = {"env": "CartPole-v1", "rollout_episodes": 1} if name == "rollouts" else {}
        outputs = {"outputs": "action", "memory": "none"}
        st.Trainer(trained_on, run_dir="runs/reach", epochs=1, **SMALL | env | outputs).fit()
    names, ran = names_taken_for_granted(), 0
    for language, text in blocks(PAGES[name]):
        if language == "python":
            exec(text, names)
            ran += 1
        for command in commands(text) if language == "sh" else ():
            assert main([*command, *SHORTENED.get(command[0], "").split()]) == 0, capsys.readouterr().err
            ran += 1
    assert ran
    sys.modules.pop("runner", None)
