"""Keys, field names and paths stay text: in CSV files, on the terminal and in commands."""

import csv
import os
import subprocess

import pytest

from streamtrain.cli.main import main
from streamtrain.errors import shell_word
from streamtrain.runs.display import Display
from streamtrain.storage.tables import Table, csv_text, read_csv
from tests.formats.writers import plain_episode, write_npz

CODES = "\x1b[2J\x9b31m\x07\r\u202e"
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1", "-"]
OTHERS = ["'=1+1", "''-1", "'tis", "a\rb", "a\r\nb", "a\nb", "end\r", 'a,"b"', "-1", "", "\udcff", CODES]


def test_cells_are_no_formulas_and_are_read_back(tmp_path):
    rows = [{"episode": text, "=loss": text} for text in FORMULAS + OTHERS]
    Table(path := tmp_path / "a.csv", list(rows[0]), rows[1:]).append(rows[0])
    assert read_csv(path) == [*rows[1:], rows[0]]
    with path.open(newline="", errors="surrogateescape") as file:
        header, *cells = csv.reader(file)
    assert header == ["episode", "'=loss"] and len(cells) == len(rows)
    assert {cell for row in cells for cell in row} >= {f"'{text}" for text in FORMULAS}


def test_numbers_stay_numbers():
    values = {"a": -1.5, "b": "-1e-05", "c": "-inf", "d": None}
    assert csv_text(list(values), [values], header=False) == "-1.5,-1e-05,-inf,\n"


def test_tables_of_older_runs_are_read(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"episode,split\n=1+1,train\na\rb,val\r\nhalf a ro")
    assert read_csv(tmp_path / "a.csv") == [
        {"episode": "=1+1", "split": "train"},
        {"episode": "a\rb", "split": "val"},
    ]


def is_harmless(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", ["inspect", "fit"])
def test_commands_show_control_characters(tmp_path, capsys, command):
    write_npz(tmp_path / f"0{CODES}.npz", plain_episode() | {f"x{CODES}": plain_episode()["reward"]})
    (tmp_path / f"1{CODES}.npz").write_bytes(b"junk")
    (tmp_path / f"loop{CODES}").symlink_to(".")
    run = ["--run-dir", str(tmp_path / "run")] * (command == "fit")
    assert main([command, "--episodes-dir", str(tmp_path), "--workers", "0", *run]) == 2
    printed = "".join(capsys.readouterr())
    assert is_harmless(printed) and r"1\x1b[2J" in printed and r"loop\x1b[2J" in printed


def test_progress_lines_show_control_characters(capsys):
    Display().say(f"one\ntwo{CODES}")
    text = capsys.readouterr().out
    assert is_harmless(text) and text.startswith("one\ntwo\\x1b")


@pytest.mark.parametrize("word", ["runs/a", "a b", "it's $HOME `x` *", f"é'\\!{CODES}7\n", "\udcff"])
def test_a_shell_reads_a_quoted_word_back(word):
    assert shell_word(word).isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {shell_word(word)}"]) == os.fsencode(word)
