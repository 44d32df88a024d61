"""What a policy makes of real cameras' frames, raw fields and values in the wrong unit."""

import warnings

import numpy as np
import pytest
import simplejpeg

import streamtrain as st
from streamtrain.errors import StreamtrainWarning
from streamtrain.runtime.signature import InputPort
from tests.runtime.toy_policies import Echo

CAMERA = InputPort("camera", (24, 32, 3), "uint8")
FRAME = np.random.default_rng(0).integers(256, size=CAMERA.shape, dtype=np.uint8)
JOINTS = InputPort(
    "state", (3,), "float32", names=("pan", "elbow", "grip"), low=(-1, 0.5, 0), high=(1, 1.5, 0)
)


def seen(frame, port=CAMERA, **options):
    return Echo(port, **options)({port.name: frame})[port.name]


def test_a_frame_of_another_size_is_averaged_to_the_recorded_one():
    large = np.random.default_rng(1).integers(256, size=(48, 64, 3), dtype=np.uint8)
    assert np.abs(seen(large) - large.reshape(24, 2, 32, 2, 3).mean(axis=(1, 3))).max() <= 1
    np.testing.assert_array_equal(seen(FRAME.repeat(3, 0).repeat(3, 1)), FRAME, strict=True)
    np.testing.assert_array_equal(seen(FRAME[:12, :16]), FRAME[:12, :16].repeat(2, 0).repeat(2, 1))
    channels_first = InputPort("camera", (3, 24, 32), "uint8")
    np.testing.assert_array_equal(
        seen(large.transpose(2, 0, 1), channels_first), seen(large).transpose(2, 0, 1)
    )


def test_the_ids_of_a_mask_are_not_averaged():
    ids = np.random.default_rng(0).choice(np.uint8([0, 200]), (48, 64))
    assert set(seen(ids, InputPort("mask", (24, 32), "uint8")).flat) == {0, 200}


def test_another_aspect_ratio_needs_a_crop():
    wide = np.pad(FRAME, [(0, 0), (5, 5), (0, 0)])
    with pytest.raises(st.StreamtrainError, match=r"42x24 has another aspect ratio .* 32x24.*crop='center'"):
        seen(wide)
    for crop in ("center", (5, 0, 32, 24), {"camera": "center"}):
        np.testing.assert_array_equal(seen(wide, crop=crop), FRAME)
    np.testing.assert_array_equal(seen(wide.repeat(2, 0).repeat(2, 1), crop="center"), FRAME)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME, {"crop": (8, 0, 32, 24)}, "does not fit in its frame of 32x24"),
        (FRAME, {"crop": (0, 0, 24, 24)}, "must have the aspect ratio"),
        (FRAME, {"crop": "middle"}, "must be 'center' or"),
        (FRAME, {"crop": {"cam": "center"}}, "crop: unknown camera 'cam'. Did you mean camera"),
        (FRAME, {"bgr": ["wrist"]}, "bgr: unknown camera 'wrist'"),
        (FRAME[..., :2], {}, r"has shape \(24, 32, 2\)"),
        (FRAME[:0], {}, "a side must be from 1"),
        (np.broadcast_to(np.uint8(0), (9000, 12000, 3)), {}, "a side must be from 1 to 4096"),
        (b"\x89PNG\r\n", {}, "not a whole JPEG"),
        (b"", {}, "not a whole JPEG"),
        (simplejpeg.encode_jpeg(FRAME)[:-300], {}, "not a whole JPEG"),
    ],
    ids=range(11),
)
def test_bad_frames_and_options_are_named(frame, options, message):
    with pytest.raises(st.StreamtrainError, match=message):
        seen(frame, **options)


def test_jpeg_bytes_are_decoded_as_in_training_and_are_never_bgr():
    data = simplejpeg.encode_jpeg(FRAME)
    expected = simplejpeg.decode_jpeg(data)
    for form in (data, bytearray(data), np.frombuffer(data, np.uint8)):
        np.testing.assert_array_equal(seen(form, bgr=True), expected, strict=True)
    np.testing.assert_array_equal(seen(FRAME[..., ::-1], bgr=["camera"]), FRAME)
    for white in (1, 255):
        floats = InputPort("camera", (3, 24, 32), "float32", low=(0,), high=(white * 0.9,))
        np.testing.assert_allclose(seen(data, floats), expected.transpose(2, 0, 1) / 255 * white, rtol=1e-6)
    with pytest.raises(st.StreamtrainError, match="holds no photos"):
        seen(data, InputPort("depth", (24, 32), "uint16"))


def test_defined_inputs_are_made_from_the_raw_fields():
    policy = Echo(JOINTS, CAMERA, define={"state": "arm/q[1:3],grip", "camera": "front"})
    found = policy({"arm": {"q": [9, 0, 1]}, "grip": 0, "front": simplejpeg.encode_jpeg(FRAME)})
    assert found["state"].tolist() == [0, 1, 0] and found["camera"].shape == CAMERA.shape
    with pytest.raises(
        st.StreamtrainError, match=r"cannot make state=arm/q\[1:3\],grip: unknown field 'grip'"
    ):
        policy({"arm/q": [9, 0, 1], "front": FRAME})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            [0, 57, 0],
            r"state\[1\] \(elbow\) is 57, far outside the demonstrated 0.5 to 1.5\. .*degrees instead",
        ),
        ([-800, 1200, 0], "In all, 2 of its columns are. Is it in millimetres instead of metres"),
        ([0, -1.2, 0], "the opposite sign"),
        ([0, 90_909, 0], "Check its unit"),
    ],
)
def test_an_input_far_outside_its_range_gives_one_warning_or_an_error(state, message):
    policy = Echo(JOINTS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        policy({"state": [-2.9, 2.4, 7]})  # near enough, and a column that never varied
        assert not caught
        for _ in range(2):
            policy.reset()
            policy({"state": state})
    assert len(caught) == 1
    with pytest.raises(st.StreamtrainError, match=message) as raised:
        seen(state, JOINTS, strict=True)
    assert str(caught[0].message) == str(raised.value)


def test_the_stated_unit_decides_the_likely_cause_and_float_pixels_are_checked_too():
    port = InputPort("reach", (), "float32", units="m", low=(0,), high=(1,))
    with pytest.warns(StreamtrainWarning, match="reach is 40, .* 0 to 1 m. Is it in millimetres"):
        seen(40, port)
    with pytest.warns(StreamtrainWarning, match="pixels from 0 to 255 instead of from 0 to 1"):
        seen(FRAME, InputPort("camera", CAMERA.shape, "float32", low=(0,), high=(1,)))
