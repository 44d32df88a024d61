"""The choices of the automatic recipe, which are made without TensorFlow."""

import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.planning.fields import choose_fields
from streamtrain.planning.fit_settings import FitSettings, recipe_of
from streamtrain.planning.recipe.rules import draft_recipe
from streamtrain.settings.config_file import config_text, read_config
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool
from tests.arm import arm_episodes, cue_episodes
from tests.episodes import InMemory, random_episodes, run_without_tensorflow, write_npz


def chosen(episodes, **given):
    """The final settings and the printed reasons."""
    dataset = st.Dataset(episodes if isinstance(episodes, st.EpisodeLoader) else InMemory(episodes))
    sources = FitSettings.collect({"recipe": "auto", **given}, None, False)
    settings = sources.before_recipe()
    with Pool(0, None) as pool:
        draft = draft_recipe(pool, dataset, choose_fields(dataset, settings), sources.fixed(settings), False)
    settings = sources.with_recipe(settings, draft.values)
    choose_fields(dataset, settings)
    return settings, draft.reasons


def smooth_episodes(count=20, length=200, period=150, lag=1):
    rng = np.random.default_rng(0)
    phases = rng.uniform(0, 7, (count, 1, 2)) + 2 * np.pi * np.arange(length + lag)[:, None] / period
    return [{"observation": np.sin(it[:-lag]), "action": np.sin(it[lag:])} for it in phases]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"seed": 3, "max_time": 5},
        {"outputs": ["action:l1"], "val_fraction": 0.2},
        {"env": "A", "workers": 1},
    ],
)
def test_data_fields_heads_seed_rollouts_and_resources_leave_the_recipe_automatic(given):
    assert recipe_of(given) == ("auto", "")


@pytest.mark.parametrize(
    "name", ["epochs", "updates", "batch_size", "model", "window", "units", "chunk", "crop"]
)
def test_any_other_setting_makes_the_default_plain_with_a_hint(name):
    recipe, hint = recipe_of({name: 1})
    assert recipe == "plain" and name.replace("_", "-") in hint and "--recipe auto" in hint
    assert recipe_of({name: 1, "recipe": "plain"}) == ("plain", "")
    assert recipe_of({name: 1, "recipe": "AUTO"}) == ("auto", "")


@pytest.mark.parametrize("other", [{"recipe": "plain"}, {"epochs": 3}, {"updates": 3}])
def test_effort_is_rejected_where_it_would_do_nothing(other):
    assert recipe_of({"effort": 2, "batch_size": 4}) == ("auto", "")
    with pytest.raises(st.StreamtrainError, match="--effort"):
        recipe_of({"effort": 2, **other})


def test_a_choice_that_was_switched_off_stays_off_in_the_config(tmp_path):
    settings, _ = chosen(arm_episodes(), quaternions=[])
    (tmp_path / "config.yaml").write_text(config_text(settings.to_values()))
    assert chosen(arm_episodes(), **read_config(tmp_path / "config.yaml"))[0] == settings


def test_no_setting_is_lost_for_want_of_a_layer():
    assert (
        chosen(smooth_episodes(), units=512)[0].layers
        == chosen(smooth_episodes(), dropout=0.1)[0].layers
        == 1
    )
    with pytest.raises(st.StreamtrainError, match="--layers 0"):
        Settings(layers=0, memory="gru")


def test_a_rare_cue_or_press_is_no_glitch():
    rng, episodes = np.random.default_rng(0), cue_episodes(40, 150)
    for index, episode in enumerate(episodes):
        press = (index % 5 == 0) * (np.arange(150) // 4 == 20) + rng.normal(0, 0.002, 150)
        episode["observation"] += rng.normal(0, 0.005, (150, 2))
        episode["action"] = np.column_stack([episode["action"], press])
    settings, reasons = chosen(episodes, outputs=["action[0]"])
    assert settings.memory == "gru"
    assert not any("extreme" in reason for reason in [*reasons, *chosen(episodes)[1]])


def test_goals_parts_of_inputs_and_odd_names_keep_their_columns():
    episodes = [{**it, "o": it["state"][:, :1], "b,c": it["state"][:, 3:5]} for it in arm_episodes()]
    dataset = st.Dataset(InMemory(episodes))
    settings, _ = chosen(episodes, inputs=["o", "b,c"], goal=["state"], outputs=["action"])
    assert choose_fields(dataset, settings).codings["goal/state"].quaternions == (6,)
    assert settings.relative_to == {"action[0:2]": "b,c"}
    fields = choose_fields(dataset, chosen(episodes, inputs=["state"], outputs=["state[6:10]@1"])[0])
    assert fields.codings["state"].quaternions == (6,) and fields.outputs[0].coding.quaternions == (0,)


def test_each_kind_of_column_is_chosen_with_its_reason():
    settings, reasons = chosen(arm_episodes())
    assert settings.angles == {"state[5]": "degrees", "action[3]": "degrees"}
    assert settings.quaternions == ("state[6:10]", "action[4:8]")
    assert settings.two_valued == ("action[8]",)
    assert settings.relative_to == {"action[0:8]": "state[3:5],state[1],state[5:10]"}
    assert "action[0:8] follows state[3:5],state[1],state[5:10]: learning the difference" in reasons
    assert settings.memory == "none" and settings.outputs == ("action:denoiser",)


def test_the_chunk_follows_the_pace_of_the_actions_and_the_rate():
    slow, fast = (chosen(smooth_episodes(period=period))[0] for period in (150, 50))
    assert (slow.chunk, slow.execute, fast.chunk, fast.execute) == (28, 14, 8, 4)
    assert chosen(random_episodes([100] * 20))[0].chunk is None

    class AtFiveHertz(InMemory):
        def declared_metadata(self):
            return st.Metadata(rate=5)

    assert chosen(AtFiveHertz(smooth_episodes()))[0].execute == 5


def test_demonstrations_that_disagree_get_noise_and_more_training():
    agreeing = random_episodes([300] * 20)
    rng = np.random.default_rng(1)
    either = [{**it, "action": it["action"] * rng.choice([-1, 1], (300, 1))} for it in agreeing]
    one, several = chosen(agreeing)[0], chosen(either)[0]
    assert one.denoiser_noise == 0 < several.denoiser_noise and one.epoch_updates < several.epoch_updates


def delayed_episodes():
    return [{**it, "action": np.roll(it["action"], 5, axis=0)} for it in random_episodes([60] * 30)]


@pytest.mark.parametrize("episodes", [cue_episodes, delayed_episodes])
def test_recurrence_is_chosen_where_an_earlier_step_decides_a_continuous_action(episodes):
    settings, _ = chosen(episodes())
    assert (settings.memory, settings.window, settings.trim_idle) == ("gru", 0, False)


@pytest.mark.parametrize("noise", [0, 0.3, 3])
def test_noisy_actions_are_not_taken_for_a_need_of_memory(noise):
    rng = np.random.default_rng(0)
    episodes = [{**it, "action": it["action"] + rng.normal(0, noise, (200, 2))} for it in smooth_episodes()]
    assert chosen(episodes)[0].memory == "none"


def test_idle_starts_are_trimmed_unless_the_robot_waits_for_something():
    def waiting(episode):
        return {name: np.concatenate([rows[:1]] * 20 + [rows]) for name, rows in episode.items()}

    idle = list(map(waiting, smooth_episodes()))
    assert chosen(idle)[0].trim_idle and not chosen(idle, trim_idle=False)[0].trim_idle
    countdown = np.linspace(-1, 0, 20).tolist() + [0] * 200
    for episode in idle:
        episode["observation"] = np.column_stack([episode["observation"], countdown])
        episode["action"] = episode["action"] - episode["action"][0]
    assert not chosen(idle)[0].trim_idle


def test_given_settings_win_and_the_rest_fits_around_them():
    settings, reasons = chosen(
        smooth_episodes(), execute=30, updates=1000, outputs=["action:flow"], memory="lstm"
    )
    assert (settings.execute, settings.chunk, settings.updates, settings.epochs) == (30, 60, 1000, None)
    assert settings.outputs == ("action:flow",) and settings.memory == "lstm" and settings.layers == 1
    assert any("1,000 updates" in reason for reason in reasons)
    assert chosen(smooth_episodes(), chunk=6)[0].execute == 3
    assert chosen(smooth_episodes(), chunk=200, outputs=["action:flow"])[0].flow_units == 800
    assert chosen(arm_episodes(), angles={})[0].angles == {}


def test_effort_scales_the_length():
    usual, double = (chosen(smooth_episodes(), effort=effort)[0] for effort in (1, 2))
    assert double.epoch_updates == pytest.approx(2 * usual.epoch_updates, rel=0.05)


def test_cameras_get_crops_and_keypoints_and_the_state_cannot_be_relied_on():
    episodes = [{**it, "image": np.zeros((30, 120, 160, 3), np.uint8)} for it in smooth_episodes(4, 30)]
    settings, _ = chosen(episodes, inputs=["image", "observation"])
    assert (settings.pooling, settings.image_size, settings.history) == ("keypoints", 96, 1)
    assert settings.crop and settings.state_dropout


def test_inspect_shows_the_choices_without_tensorflow(tmp_path):
    write_npz(tmp_path / "arm", arm_episodes())
    arguments = ["inspect", "--episodes-dir", "arm", "--workers", "0"]
    assert "action[8] is either 0.011 or 0.04" in run_without_tensorflow(tmp_path, arguments).stdout
    found = json.loads(run_without_tensorflow(tmp_path, [*arguments, "--json"]).stdout)
    assert found["fit"]["recipe"]["settings"]["quaternions"] == ["state[6:10]", "action[4:8]"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"angles": ["stat[5]=degrees"]}, "--angles.*'stat'. Did you mean state"),
        ({"angles": ["state[50]=degrees"]}, "selects nothing"),
        ({"quaternions": ["state[6:9]"]}, "has 3 columns"),
        ({"quaternions": ["state[5:9]"], "angles": ["state[5]=degrees"]}, r"state\[5\] is given twice"),
        ({"two_valued": ["state[0]"]}, "--two-valued.*continuous output"),
        ({"relative_to": ["action[0:3]=state[0:2]"]}, "has 3 columns, but state.0:2. has 2"),
        ({"relative_to": ["action[4:6]=state[6:8]"], "quaternions": ["action[4:8]"]}, "all or none"),
    ],
)
def test_wrong_columns_are_rejected_by_name(settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        choose_fields(st.Dataset(InMemory(arm_episodes(2))), Settings(**settings))
