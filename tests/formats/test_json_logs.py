"""JSON and JSON Lines logs, and DonkeyCar's tubs."""

import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from tests.episodes import defaults_of, problems_of
from tests.formats.log_writers import lines, write_image, write_tub
from tests.formats.writers import assert_same

RECORDS = [{"t": n / 10, "obs": {"q": [n, -n], "open": n > 1}, "action": [n + 0.5]} for n in range(4)]
EXPECTED = {
    "t": np.arange(4) / 10,
    "obs/q": np.arange(4.0)[:, None] * [1, -1],
    "obs/open": np.arange(4) > 1,
    "action": np.arange(4)[:, None] + 0.5,
}


def opened(tmp_path, text, name="log.jsonl", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return st.open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("log.jsonl", lines(RECORDS), "utf-8"),
        ("LOG.NDJSON", lines(RECORDS).replace("\n", "\r\n\r\n"), "utf-16"),
        ("log.json", lines(RECORDS), "utf-8-sig"),
        ("log.json", json.dumps(RECORDS, indent=2), "utf-8"),
        ("log.json", json.dumps({"robot": {"joints": 2}, "steps": RECORDS}), "utf-8"),
        ("log.json", json.dumps({key: [it[key] for it in RECORDS] for key in RECORDS[0]}), "utf-8"),
        ("log.jsonl", "# first try\n" + lines([{"robot": "arm"}, *RECORDS, {"ended": "well"}]), "utf-8"),
        ("log.jsonl", lines([*RECORDS, RECORDS[0] | {"action": None}]), "utf-8"),
        (
            "log.jsonl",
            lines(it | {"t": str(it["t"]), "info": None, "names": ["a"]} for it in RECORDS),
            "utf-8",
        ),
    ],
)
def test_each_way_to_write_a_log_gives_the_same_episode(tmp_path, name, text, encoding):
    dataset = opened(tmp_path, text, name, encoding)
    assert_same(dataset[0], EXPECTED)
    assert (defaults_of(dataset).inputs, defaults_of(dataset).outputs) == (("obs/q", "obs/open"), ("action",))
    assert dataset.rate == pytest.approx(10)


def test_a_null_is_reported_with_its_step(tmp_path):
    records = [*RECORDS[:2], RECORDS[2] | {"obs": {"q": [1, None]}}, RECORDS[3] | {"obs": None}]
    dataset = opened(tmp_path, lines(records))
    assert np.isnan(dataset[0]["obs/q"]).tolist() == [[False, False]] * 2 + [[False, True], [True, True]]
    assert [(it["field"], it["step"]) for it in problems_of(dataset, "not finite")] == [
        ("obs/q", 2),
        ("obs/open", 2),
    ]


def test_what_a_file_says_of_its_episode_is_used(tmp_path):
    for n in range(2):
        about = {"meta": {"fps": 30}, "instruction": f"go to {n}", "success": n == 0}
        (tmp_path / f"ep{n}").mkdir()
        (tmp_path / f"ep{n}" / "steps.json").write_text(json.dumps(about | {"steps": RECORDS}))
        (tmp_path / f"ep{n}" / "camera.json").write_text(json.dumps({"matrix": [1, 2, 3]}))
    (tmp_path / "summary.csv").write_text("name,value\nsteps,8\n")
    dataset = st.open_dataset(tmp_path)
    assert (dataset.episode_keys, dataset.rate) == (["ep0/steps.json", "ep1/steps.json"], 30)
    assert dataset[1]["instruction"][0] == "go to 1"
    assert [it["episode"] for it in problems_of(dataset, "failed")] == ["ep1/steps.json"]


def test_a_last_line_that_was_cut_off_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(StreamtrainWarning, match="truncated: its last line is left out"):
        assert_same(opened(tmp_path, lines(RECORDS) + '{"t": 0.4, "ob\0\0')[0], EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS)[:-20], "truncated or damaged"),
        (lines(RECORDS).replace('"t": 0.1', '"t" 0.1'), "line 2"),
        (lines(RECORDS) + '{"t": 1,}\n', "line 5"),
        (lines(it | {"episode": n // 2} for n, it in enumerate(RECORDS)), "holds 2 episodes"),
        (lines([*RECORDS, RECORDS[0] | {"action": [1, 2]}]), r"step 4, key 'action'.*shape is \(2,\)"),
        (lines([{"action": 1, "a": json.loads('{"a":' * 40 + "1" + "}" * 40)}]), "nested more deeply"),
        ("[" * 100_000, "truncated or damaged"),
    ],
    ids=range(7),
)
def test_a_bad_log_is_named(tmp_path, text, message):
    (tmp_path / "log.jsonl").write_text(text)
    with pytest.raises(st.StreamtrainError, match=message):
        st.open_dataset(tmp_path, ["action"])[0]


def test_a_log_without_an_action_proposes_the_next_state(tmp_path):
    dataset = opened(tmp_path, lines({"q": it["obs"]["q"]} for it in RECORDS))
    assert "--outputs q@1" in defaults_of(dataset).notes[0]


def test_an_episode_of_a_tub_ends_with_its_session_at_deleted_records_and_at_a_pause(tmp_path):
    write_tub(tmp_path / "monday", "aaaaaaabbbbbbb", deleted=[2, 13], pause_at=10)
    dataset = st.open_dataset(tmp_path)
    indices = {key: dataset[key]["_index"].tolist() for key in dataset.episode_keys}
    assert indices == {
        "monday/0": [0, 1],
        "monday/3": [3, 4, 5, 6],
        "monday/7": [7, 8, 9],
        "monday/10": [10, 11, 12],
    }
    assert dataset["monday/3"]["cam/image_array"][:, 0, 0, 0].tolist() == [30, 40, 50, 60]
    chosen = defaults_of(dataset)
    assert (chosen.inputs, chosen.outputs) == (("cam/image_array",), ("user/angle", "user/throttle"))
    assert dataset.rate == pytest.approx(20)


def test_a_tub_in_the_older_layout_is_read(tmp_path):
    for index in (1, 2, 4, 5, 6, 7):
        write_image(tmp_path / f"{index}_cam.jpg", index, "jpeg")
        record = {"cam/image_array": f"{index}_cam.jpg", "user/angle": index, "user/throttle": 1}
        (tmp_path / f"record_{index}.json").write_text(json.dumps(record))
    (tmp_path / "exclude.json").write_text("[7]")
    assert [it["cam/image_array"][:, 0, 0, 0].tolist() for it in st.open_dataset(tmp_path)] == [
        [1, 2],
        [4, 5, 6],
    ]


def test_a_damaged_manifest_is_named(tmp_path):
    (write_tub(tmp_path) / "manifest.json").write_text("[]\n[]\n")
    with pytest.raises(st.StreamtrainError, match=r"manifest\.json is damaged"):
        st.open_dataset(tmp_path)


def test_other_files_beside_the_episodes_do_not_change_the_format(tmp_path):
    (tmp_path / "run_1.json").write_text(json.dumps(RECORDS))
    (tmp_path / "model.pt").write_bytes(b"weights")
    assert st.open_dataset(tmp_path).loader.format_name == "json"
    (tmp_path / "log.csv").write_text("x,action\n1,2\n3,4\n")
    assert st.open_dataset(tmp_path).loader.format_name == "csv"


def test_the_advice_to_name_an_output_is_given_once_and_only_while_it_is_needed(tmp_path, capsys):
    opened(tmp_path, lines({"q": it["obs"]["q"]} for it in RECORDS))
    for flags, count in (([], 1), (["--outputs", "q@1"], 0)):
        main(["inspect", "--episodes-dir", str(tmp_path), "--workers", "0", "--json", *flags])
        assert json.dumps(json.loads(capsys.readouterr().out)["fit"]).count("with --outputs,") == count
