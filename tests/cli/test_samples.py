"""`inspect` and `fit` on every sample dataset. They run in this process, to import TensorFlow only once."""

import json

import pytest

from streamtrain.cli.main import main
from tests.formats.manifest import every_sample

WITHOUT_ACTION = {"zarr_zip_umi_jpegxl"}


@every_sample
def test_inspect_finds_every_episode_usable(samples, entry, capsys):
    assert main(["inspect", "--episodes-dir", str(samples / entry["name"]), "--json", "--workers", "0"]) == 0
    lengths = json.loads(capsys.readouterr().out)["episode_lengths"]
    assert [lengths[key] for key in entry["episode_ids"]] == entry["episode_lengths"]


def test_inspect_does_not_end_on_good_news_if_fit_would_stop(samples, capsys):
    main(["inspect", "--episodes-dir", str(samples / min(WITHOUT_ACTION)), "--workers", "0"])
    assert capsys.readouterr().out.endswith("but fit would stop\n")


@every_sample
@pytest.mark.long
def test_fit_trains_or_names_the_flag_that_it_needs(samples, entry, tmp_path, capsys):
    command = ["fit", "--episodes-dir", str(samples / entry["name"]), "--updates", "1", "--workers", "1"]
    command += ["--memory", "none", "--units", "8", "--dense", "8", "--image-size", "16"]
    if entry["name"] in WITHOUT_ACTION:
        assert main([*command, "--run-dir", str(tmp_path / "rejected")]) == 2
        command += ["--outputs", *capsys.readouterr().err.rpartition("pass --outputs")[2].split()]
    assert main([*command, "--run-dir", str(tmp_path / "run")]) == 0, capsys.readouterr().err
    assert list((tmp_path / "run").glob("*.keras"))
