import contextlib
import csv
import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import streamtrain as st
from streamtrain.errors import StreamtrainWarning
from streamtrain.formats.csv.loader import CSVLoader
from tests.episodes import defaults_of
from tests.formats.reading import read_every_field

CLEAN = "t,q0,q1,action\n0.0,0.5,-1.25,1\n0.1,1.234,2e-3,0\n0.2,1500.5,3,1\n"
EXPECTED = {"t": [0, 0.1, 0.2], "q": [[0.5, -1.25], [1.234, 0.002], [1500.5, 3]], "action": [1, 0, 1]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "german": GERMAN.replace("1500", "1.500"),
    "french": GERMAN.replace("1500", "1\u202f500").replace("-1", "\u22121"),
    "thousands": CLEAN.replace("1500.5", '"1,500.5"'),
    "quoted commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "tabs": GERMAN.replace(";", "\t"),
    "aligned": "  " + CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "declared": "sep=|\n" + CLEAN.replace(",", "|"),
    "old mac": CLEAN.replace("\n", "\r"),
    "doubled ends": CLEAN.replace("\n", "\r\r\n") + "\x1a",
    "title": "Pick and place, run 3\n\nrate,100,,\nrobot,ur5,,\n,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "numpy": "# saved, at 10.5 Hz\n# " + CLEAN.replace(",", " "),
    "ros": "%" + CLEAN,
    "units row": f"{HEADER}\ns,rad,deg,-\n{BODY}",
    "units in names": CLEAN.replace("q0", "q[0] (rad)").replace("q1", "q[1] (rad)"),
    "units in cells": CLEAN.replace("0.5,-", "0.5 mm,-").replace("1.234", "1.234mm"),
    "from one": CLEAN.replace("q1", "q_2").replace("q0", "q_1"),
    "restarted": CLEAN.replace("0.1,", f"# paused\nrobot restarted\n{HEADER}\n0.1,"),
    "footer": CLEAN + "Total,1502.234,1.752,2\nEnd of log, 3 rows\n\0\0\0",
    "lists": 't,q,action\n0,"[0.5, -1.25]",1\n0.1,[1.234 2.e-03],0\n0.2,"[1500.5,3]",1\n',
}


def read(tmp_path, content, **options):
    (tmp_path / "e.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: rows.tolist() for name, rows in st.open_dataset(tmp_path, **options)[0].items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_result(tmp_path, name):
    assert read(tmp_path, VARIANTS[name]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert read(tmp_path, "höhe;note\n0,5;café\n".encode(encoding)) == {"höhe": [0.5], "note": ["café"]}
    assert read(tmp_path, 'x,note\r\n120,"a\r\nb"\r\n'.encode(encoding)) == {"x": [120], "note": ["a\nb"]}


def test_the_numbers_of_a_file_in_another_code_page_are_read(tmp_path):
    assert read(tmp_path, "x,note\n12,成功。\n".encode("shift_jis"))["x"] == [12]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n0,5\n1,5\n", {"x": [0.5, 1.5]}),
        (
            "force x\tnote\n1\tok\n2\tit did slip\n3\t\n",
            {"force x": [1, 2, 3], "note": ["ok", "it did slip", ""]},
        ),
        ("1,2\n3,4\n", {"column": [[1, 2], [3, 4]]}),
        (",0,1\n0,0.5,2\n", {"index": [0], "column": [[0.5, 2]]}),
        ("q10,q9,q2\n1,2,3\n", {"q10": [1], "q9": [2], "q2": [3]}),
        (
            "j2_pos,j1_pos,cam0,cam1\n1,2,a.png,b.png\n",
            {"j_pos": [[2, 1]], "cam0": ["a.png"], "cam1": ["b.png"]},
        ),
        ("x,open,day\n12.5%,TRUE,1.2.2024\n", {"x": [0.125], "open": [True], "day": ["1.2.2024"]}),
        ('x,y,note\n1,2,"a,\nb"\n3,4\n', {"x": [1, 3], "y": [2, 4], "note": ["a,\nb", ""]}),
        (
            "x,y,z\n1,,\nnan,n/a,-\n4,5,6\n",
            {"x": [1, np.nan, 4], "y": [np.nan, np.nan, 5], "z": [np.nan, np.nan, 6]},
        ),
    ],
)
def test_columns(tmp_path, text, expected):
    np.testing.assert_equal(read(tmp_path, text), expected)


def test_options(tmp_path):
    assert list(read(tmp_path, CLEAN, vectors="false")) == ["t", "q0", "q1", "action"]
    assert read(tmp_path, "a;b\n1,234;1.234\n", decimal="comma") == {"a": [1.234], "b": [1234]}
    assert read(tmp_path, "a;b\n1,234;1.234\n", decimal="point") == {"a": [1234], "b": [1.234]}
    assert read(tmp_path, "力:b\n1:2\n".encode("shift_jis"), separator=":", encoding="shift_jis")["力"] == [1]
    with pytest.raises(st.StreamtrainError, match="unknown encoding"):
        read(tmp_path, CLEAN, encoding="utf-9")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n7;1\n1,234;2\n", r"line 3, column 'a': '1,234' may be 1.234 or 1234.*decimal=comma"),
        ("a;b\n0,5;1.234\n", r"line 2, column 'b': '1.234' may be"),
        (CLEAN.replace("2e-3", "#DIV/0!"), r"line 3, column 'q1': '#DIV/0!' is not a number"),
        (CLEAN.replace("0.5,-", "0.5 m,-").replace("1.234", "1.234 mm"), "mixes the units m and mm"),
        (CLEAN[:-5], "line 4 has 2 cells.*truncated"),
        (CLEAN.replace(".", ","), "line 2 has 7 cells.*Decimal commas"),
        (CLEAN.replace("q1", "q0"), "two columns are called 'q0'"),
        ('x,note\n1,"open\n2,b\n3,c\n', "line 2 has a quote that is never closed"),
        ("episode,x\n0,1\n1,2\n", "holds 2 episodes"),
        (CLEAN.replace("1500", "15\x0000"), "line 4, column 'q0'.*is not a number"),
        (CLEAN.replace("1500", "1\x005\x0000"), "line 4, column 'q0'.*is not a number"),
        (CLEAN.replace("2e-3", "\0" * 8), "line 3 holds zero bytes"),
        (HEADER, "no rows of numbers"),
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS pointer"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_messages(tmp_path, text, message):
    (tmp_path / "run.csv").write_text(text)
    with pytest.raises(st.StreamtrainError, match=message):
        read_every_field(tmp_path)


def test_a_folder_streams_whatever_its_text_columns_hold(tmp_path):
    for name, rows in {
        "run 10.CSV": "1,2,3\n",
        "run 2.csv": "0.5,0.25,it slipped\n1,1,\n",
        "._1.csv": "",
    }.items():
        (tmp_path / name).write_text("x,action,note\n" + rows)
    (tmp_path / "summary.csv").write_text("file,score\nrun 2,1\n")
    with pytest.warns(StreamtrainWarning, match=r"summary\.csv"):
        dataset = st.open_dataset(tmp_path)
    assert dataset.episode_keys == ["run 2.csv", "run 10.CSV"]
    with st.EpisodeStream(dataset, batch_size=2, workers=0) as stream:
        assert next(iter(stream))["action"].sum() == 3.25


@pytest.mark.parametrize(
    ("header", "inputs", "outputs"),
    [
        ("Time (s),frame_id,q0,q1,next_q,reward,done,Action 0,Action 1,prev_action", ("q",), ("Action",)),
        ("t_ms,q0,q1,q_des0,q_des1,gripper,cmd_x,gripperCmd", ("q", "gripper"), ("cmd_x", "gripperCmd")),
        ("timestamp,q0,q1,gripper", ("q", "gripper"), ()),
    ],
)
def test_defaults(tmp_path, header, inputs, outputs):
    (tmp_path / "e.csv").write_text(f"{header}\n0.5" + ",1" * header.count(","))
    dataset = st.open_dataset(tmp_path / "e.csv")
    defaults = defaults_of(dataset)
    assert (defaults.inputs, defaults.outputs) == (inputs, outputs)
    assert outputs or "--outputs q@1" in defaults.notes[0]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    rows=some.lists(some.tuples(*[some.floats(allow_nan=False, allow_infinity=False)] * 3), max_size=6),
    text=some.text('ab ,;|"\té', max_size=8),
    separator=some.sampled_from(",;\t|"),
    mark=some.sampled_from(".,"),
    end=some.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=some.sampled_from(["", "Run 7\n", "Robot log; 2024, May\n\n", "# 1,2,3\n"]),
)
def test_written_numbers_are_read_back(tmp_path_factory, rows, text, separator, mark, end, title):
    rows = [[0.5, 1.0, 2.0], *map(list, rows)]
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator=end)
    writer.writerow(["phase", "q0", "q1", "q2"])
    writer.writerows([f"x{text}", *(repr(value).replace(".", mark) for value in row)] for row in rows)
    assert read(tmp_path_factory.mktemp("csv"), title + stream.getvalue())["q"] == rows


def test_damage_gives_values_or_a_message(tmp_path):
    rng = random.Random(0)
    for attempt in range(1000):
        text = list(rng.choice(list(VARIANTS.values())))
        for _ in range(rng.randint(1, 6)):
            place = rng.randrange(len(text) + 1)
            text[place : place + rng.choice([0, 1, 1, 9])] = rng.choice(["", *'",;\n\t #%-.e0[]\0²', "nan"])
        (tmp_path / f"{attempt}.csv").write_bytes("".join(text).encode())
        with contextlib.suppress(st.StreamtrainError):
            episode = CSVLoader(tmp_path / f"{attempt}.csv").load(f"{attempt}.csv")
            assert len({len(episode[name]) for name in episode}) == 1


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("task", ["€", "угол", "一"])
def test_utf_16_without_a_byte_order_mark_is_never_garbled(tmp_path, encoding, task):
    (tmp_path / "a.csv").write_bytes(f"x,action,task\n1,2,{task}\n3,4,{task}\n".encode(encoding))
    with pytest.raises(st.StreamtrainError, match=r"byte-order mark.*encoding=utf-16-le"):
        st.open_dataset(tmp_path)[0]
    assert st.open_dataset(tmp_path, encoding=encoding)[0]["task"].tolist() == [task] * 2


def test_a_byte_order_mark_never_ends_up_in_a_name(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"\xef\xbb\xbfaction,x,task\n1,2,caf\xe9\n3,4,caf\xe9\n")
    assert st.open_dataset(tmp_path)[0]["action"].tolist() == [1, 3]
    (tmp_path / "a.csv").write_bytes("x,action\n1,2\n3,4\n".encode("utf-16")[:-1])
    with pytest.raises(st.StreamtrainError, match="damaged"):
        st.open_dataset(tmp_path)[0]
