"""The page of `inspect --report`."""

import re

import numpy as np

from streamtrain.cli.main import main
from tests.episodes import write_npz
from tests.teleoperation import teleoperated


def test_each_finding_has_its_evidence_and_keys_stay_text(tmp_path, capsys):
    episodes = teleoperated(12, camera=True)
    episodes[0]["state"][17, 0] = 65535
    episodes[1]["timestamp"][40:] += 1
    episodes[2]["image"][:] = 0
    episodes[3]["state"][30:55] = episodes[3]["state"][30]
    episodes[4]["state"][:, :5] *= 1000
    episodes[5]["rotation"][60:62] *= -1
    episodes[6] = {name: rows[:8] for name, rows in episodes[6].items()}
    episodes[7] = episodes[8]
    episodes[9]["action"][3, 1] = np.nan
    episodes[10]["action"] = episodes[10]["state"]
    folder, page = write_npz(tmp_path / "<b>$x", episodes), tmp_path / "new/page.html"
    flags = "--workers", "0", "--recipe", "plain", "--report", str(page)
    assert main(["inspect", "--episodes-dir", str(folder), *flags]) == 2
    assert f"report    {page}" in capsys.readouterr().out
    text = page.read_text()
    sections = dict(re.findall(r"(?s)<h2>(?:Unusable|Warning): (.*?)</h2>(.*?)(?=<h2>|</html>)", text))
    assert list(sections) == [
        *("not finite", "copy of input", "mixed units", "frozen camera", "stalled", "outlier"),
        *("duplicate", "sign flip", "time gap", "short"),
    ]
    assert [kind for kind, section in sections.items() if "<img" not in section] == []
    assert "--exclude episode_0.npz" in sections["outlier"] and "<b>" not in text


def test_only_an_html_file_is_written(tmp_path, capsys):
    folder = write_npz(tmp_path, teleoperated(1))
    assert main(["inspect", "--episodes-dir", str(folder), "--report", str(folder / "episode_0.npz")]) == 2
    assert "needs the name of an HTML file" in capsys.readouterr().err
