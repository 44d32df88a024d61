"""Tables whose cells name image files."""

import pytest

import streamtrain as st
from streamtrain.formats import CSVLoader
from tests.episodes import defaults_of, problems_of
from tests.formats.log_writers import lines, write_image


def write_table(path, **patterns):
    records = [
        {name: it.format(n) for name, it in patterns.items()} | {"speed": n, "action": n} for n in range(3)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [records[0], *(it.values() for it in records)]
    path.write_text(
        "\n".join(",".join(map(str, it)) for it in rows) if path.suffix == ".csv" else lines(records)
    )


def write_images(folder, first=0):
    for n in range(3):
        write_image(folder / f"{n}.png", first + n)


@pytest.mark.parametrize("table", ["log.csv", "log.jsonl"])
@pytest.mark.parametrize(
    "cell",
    [
        "Cam/{}.png",
        "./Cam/../Cam/{}.png",
        "day 1/Cam/{}.png",
        "/home/robot/data/day 1/Cam/{}.png",
        r"D:\drives\cam\{}.PNG",
        "file:///data/day%201/Cam/{}.png",
    ],
)
def test_a_path_from_any_machine_is_found(tmp_path, table, cell):
    write_images(tmp_path / "day 1" / "Cam")
    write_images(tmp_path / "day 2" / "Cam", 100)
    write_table(tmp_path / "day 1" / table, front=cell)
    dataset = st.open_dataset(tmp_path)
    assert dataset[0]["front"][:, 0, 0, 0].tolist() == [0, 1, 2]
    assert defaults_of(dataset).inputs == ("front", "speed")


def test_a_column_without_images_is_left_out_and_never_gets_those_of_another(tmp_path):
    write_images(tmp_path / "left" / "rgb")
    write_images(tmp_path / "rgb", 50)
    write_table(tmp_path / "log.csv", left="/x/left/rgb/{}.png", back="/x/back/{}.png")
    dataset = st.open_dataset(tmp_path)
    assert defaults_of(dataset).inputs == ("left", "speed") and dataset[0]["left"][0, 0, 0, 0] == 0
    assert (
        "none of their images" in defaults_of(dataset).notes[0] and ": back." in defaults_of(dataset).notes[0]
    )
    write_table(tmp_path / "log.csv", top="/x/top/rgb/{}.png", side="/x/side/rgb/{}.png")
    assert defaults_of(st.open_dataset(tmp_path)).inputs == ("speed",)


def test_a_missing_or_damaged_image_is_named(tmp_path):
    for n in range(5):
        write_images(tmp_path / f"ep{n}")
        write_table(tmp_path / f"ep{n}.csv", front=f"ep{n}/{{}}.png")
    (tmp_path / "ep2" / "0.png").unlink()
    (tmp_path / "ep3" / "1.png").write_bytes(b"\x89PNG")
    (tmp_path / "ep4").rename(tmp_path / ".gone")
    missing, damaged, absent = (it["message"] for it in problems_of(st.open_dataset(tmp_path), "unreadable"))
    assert "step 0: the image ep2/0.png is missing" in missing and "ep3/1.png cannot be decoded" in damaged
    assert "such as ep4/0.png" in absent
    write_images(tmp_path / "ep2")
    assert len(st.open_dataset(tmp_path)["ep2.csv"]["front"]) == 3


@pytest.mark.parametrize("cell", ["../private/{}.png", "ROOT/private/{}.png", "link/{}.png"])
def test_nothing_outside_the_dataset_is_read_unless_its_folder_is_given(tmp_path, cell):
    write_images(tmp_path / "private")
    write_table(tmp_path / "data" / "log.csv", front=cell.replace("ROOT", str(tmp_path)))
    (tmp_path / "data" / "link").symlink_to(tmp_path / "private")
    if cell.startswith("link"):
        with pytest.raises(st.StreamtrainError, match="leads out of the dataset's folder"):
            st.open_dataset(tmp_path / "data", ["front"])
    else:
        assert st.open_dataset(tmp_path / "data").spec["front"].is_text
    assert st.open_dataset(tmp_path / "data", images=tmp_path / "private")[0]["front"].shape == (3, 16, 16, 3)


def test_a_subclass_that_reads_the_files_itself_still_gets_their_names(tmp_path):
    class Own(CSVLoader):
        def format(self, episode):
            return {"first": episode["front"].astype("U1")}

    write_images(tmp_path)
    write_table(tmp_path / "log.csv", front="{}.png")
    assert st.Dataset(Own(tmp_path))[0]["first"].tolist() == ["0", "1", "2"]
    assert st.open_dataset(tmp_path, images=False)[0]["front"][0] == "0.png"
