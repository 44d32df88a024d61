import pytest

import streamtrain as st
from tests.episodes import collect

MODULE = """
from streamtrain.formats import FileLoader

class Lines(FileLoader):
    format_name = "lines"

    @classmethod
    def detect(cls, survey):
        return bool(survey.ending(".lines"))

    def list_episodes(self):
        return sorted(path.name for path in self.path.glob("*.lines"))

    def load(self, key):
        return {"action": [float(word) for word in (self.path / key).read_text().split()]}
"""


def test_an_installed_package_adds_a_format_and_a_broken_one_blocks_nothing(tmp_path, monkeypatch):
    info = tmp_path / "site" / "lines_format-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lines-format\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[streamtrain.formats]\nlines = lines_format:Lines\nbroken = absent:X\n"
    )
    (tmp_path / "site" / "lines_format.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.lines").write_text("1 2 3")
    with pytest.warns(UserWarning, match="'broken' failed"):
        detected = st.open_dataset(tmp_path / "data")
    assert collect(detected, workers=1)[0][2] == {"action": [[1, 2, 3]]}
    assert st.open_dataset(tmp_path / "data", format="lines").episode_keys == ["a.lines"]
    with pytest.raises(st.StreamtrainError, match="Did you mean lines"):
        st.open_dataset(tmp_path / "data", format="line")
