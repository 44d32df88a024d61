"""Checks the manual's links, and runs its commands and code page by page on a few small episodes."""

import re
import shlex
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml

import streamtrain as st
from streamtrain.cli import demo
from streamtrain.cli.flags import given_settings
from streamtrain.cli.main import main, parser_of
from streamtrain.settings.config_file import read_config
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag
from tests.episodes import write_npz
from tests.formats.bag_writers import arm_messages, write_bag
from tests.formats.writers import write_aloha, write_rlbench, write_robomimic
from tests.processes import serving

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
# Tracing the update takes most of the time, and a small network with SGD has the least to trace.
SMALL = {"memory": "none", "units": 4, "dense": 0, "image_size": 8, "optimizer": "sgd", "workers": 0}
SMALL_FLAGS = " ".join(f"{flag(name)} {value}" for name, value in SMALL.items())
ONLINE = f"{SMALL_FLAGS} --steps 60 --rollout-episodes 1 --rollout-at 0 --horizon 20"
# Appended to each command, so that it takes seconds.
SHORTENING_FLAGS = {
    "fit": f"{SMALL_FLAGS} --quick --videos 0 --flow-blocks 1 --flow-steps 2",
    "inspect": "--workers 0",
    "evaluate": "--workers 0",
    "compare": "--workers 0",
    "embed": "--workers 0",
    "rollout": "--episodes 2 --workers 0",
    "collect": "--episodes 3 --workers 0",
    "dagger": f"{ONLINE} --round-updates 2",
    "ppo": ONLINE,
    "dqn": ONLINE,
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
    """The streamtrain commands in a shell block, without their optional flags in brackets."""
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(re.sub(r" \[--[^]]*\]", "", line), comments=True)
        if "streamtrain" in words and words[0] in ("streamtrain", "srun"):
            yield [PLACEHOLDERS.get(word, word) for word in words[words.index("streamtrain") + 1 :]]


def assert_accepted(command):
    if command != ["--version"]:
        Settings.from_values(given_settings(parser_of(command[0]).parse(command[1:])))


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve_and_all_code_parses(name, tmp_path):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for language, text in blocks(page):
        assert name in NEEDS or not (language == "python" or (language == "sh" and any(commands(text))))
        if language == "python":
            compile(text, name, "exec")
        elif language == "yaml":
            (tmp_path / "config.yaml").write_text(text)
            Settings.from_values(read_config(tmp_path / "config.yaml"))
        elif language == "sh":
            for command in commands(text):
                assert_accepted(command)


def test_the_demo_suggests_valid_commands_and_the_setup_that_they_need(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "activate").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    ready = list(demo._next_commands("runs/demo"))
    assert len(list(map(assert_accepted, commands("\n".join(ready))))) == len(ready) == 5

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    after_make_demo = list(demo._next_commands("runs/demo"))
    assert after_make_demo.pop(0) == f"source {tmp_path}/bin/activate"
    assert after_make_demo.pop(2).startswith("pip install ai-edge-litert")
    assert after_make_demo == ready and ready[2].startswith("streamtrain export")


def test_the_job_files_hold_commands_that_fit_accepts():
    job, policy = yaml.safe_load_all((ROOT / "examples" / "tfjob.yaml").read_text())
    pod = job["spec"]["tfReplicaSpecs"]["Worker"]["template"]
    assert policy["spec"]["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    (command,) = commands((ROOT / "examples" / "slurm.sbatch").read_text())
    for words in (command, pod["spec"]["containers"][0]["command"][1:]):
        assert_accepted(words)


def episodes(**shapes):
    """Random episodes. A field with shape () is CartPole's action, and one with three axes is a camera."""
    rng = np.random.default_rng(0)

    def rows(shape):
        if shape is str:
            return rng.choice(["pick up the red ball", "put it down"])
        if len(shape) == 3:
            return rng.integers(256, size=(20, *shape), dtype=np.uint8)
        return rng.normal(size=(20, *shape)).astype(np.float32) if shape else np.arange(20) % 2

    return [{name.replace("__", "/"): rows(shape) for name, shape in shapes.items()} for _ in range(6)]


CARTPOLE = {"observation": (4,), "action": ()}
ARM = {"state": (8,), "obs__eef_pos": (3,), "obs__camera": (16, 16, 3), "action": (2,)}
# The datasets that each page's code reads.
NEEDS = {
    "README": {"my_demos": CARTPOLE},
    "deployment": {},
    "formats": {},
    "inspect": {"demos": ARM},
    "installation": {},
    "language": {"demos": CARTPOLE | {"instruction": str}},
    "loaders": {},
    "logs": {},
    "models": {"demos": {"state": (8,), "camera": (16, 16, 3), "action": (2,)}},
    "online": {},
    "performance": {},
    "recipe": {"demos": CARTPOLE},
    "reliability": {"demos": CARTPOLE},
    "rollouts": {"demos": CARTPOLE},
    "sampling": {
        "sim": {"state": (8,), "action": (2,)},
        "lab/day3": {"qpos": (9,), "gripper": (1,), "command": (2,)},
    },
    "scaling": {"demos": CARTPOLE},
    "serving": {},
    "training": {"demos": ARM | {"actions": (2,)}, "other": CARTPOLE},
    "troubleshooting": {"demos": CARTPOLE},
    "tutorial": {},
    "verdict": {},
}
NEED_A_RUN = ("deployment", "models", "rollouts", "serving", "training", "verdict")


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """The `runs/reach` of the pages that use one without training it."""
    folder = tmp_path_factory.mktemp("manual")
    demos = write_npz(folder / "demos", episodes(**CARTPOLE))
    rollouts = {"env": "CartPole-v1", "rollout_episodes": 1}
    return st.Trainer(demos, run_dir=folder / "run", epochs=1, **SMALL | rollouts).fit()


def predefined_names():
    """The names that the manual's Python blocks use without defining them."""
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
def test_the_page_runs(name, tmp_path, monkeypatch, capsys, request):
    if name in NEED_A_RUN:
        shutil.copytree(request.getfixturevalue("trained_run"), tmp_path / "runs" / "reach")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(st, "Trainer", partial(st.Trainer, quick=True, **SMALL))
    monkeypatch.setattr(st, "rollout", partial(st.rollout, workers=0))
    for folder, shapes in NEEDS[name].items():
        write_npz(tmp_path / folder, episodes(**shapes))
    if name == "formats":
        write_robomimic(tmp_path / "lift.hdf5")
        (tmp_path / "demos").mkdir()
        write_aloha(tmp_path / "demos" / "episode_0.hdf5")
        write_rlbench(tmp_path / "tasks")
    for number in range(3 * (name == "logs")):
        write_bag(tmp_path / "bags" / f"demo{number}", arm_messages(number))
    if name == "models":
        import keras  # `trained_run` has imported streamtrain.models first

        keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(2, 3, 4)]).save("encoder.keras")
    for file, source in FILES.items():
        (tmp_path / file).write_text(source)
    names, ran = predefined_names(), 0
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if name == "serving":
        st.export("runs/reach", "onnx", "reach-policy")
    servers, port = ExitStack(), "8000"
    request.addfinalizer(servers.close)
    for language, text in blocks(PAGES[name]):
        if language == "python":
            exec(text.replace(":8000", f":{port}"), names)
            ran += 1
        for command in commands(text) if language == "sh" else ():
            flags = SHORTENING_FLAGS.get(command[0], "").split()
            if command[0] == "serve":
                port = servers.enter_context(serving(command[1])).port
            else:
                assert main([*command, *flags]) == 0, capsys.readouterr().err
            ran += 1
    assert ran
    for module in ("runner", "simulated_arm"):
        sys.modules.pop(module, None)
