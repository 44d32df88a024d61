"""A camera of a bag as a column. Only the frames that are asked for are read and decoded."""

from collections.abc import Callable

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.ros_images import decoded_ros_image
from streamtrain.errors import StreamtrainError
from streamtrain.formats.rosbag.reader import Bag
from streamtrain.formats.rosbag.steps import Frames


class BagFrames(Column):
    def __init__(self, open_bag: Callable[[], Bag], frames: Frames) -> None:
        self._open_bag, self._frames = open_bag, frames
        self.shape, self.dtype = (len(frames.numbers), *frames.shape), frames.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        bag, topic, recorded = self._open_bag(), self._frames.topic, self._frames.recorded
        rows: dict[int, list[int]] = {}
        for row, number in enumerate(self._frames.numbers[start : start + len(out)].tolist()):
            rows.setdefault(number, []).append(row)
        earliest, latest = int(recorded[min(rows)]), int(recorded[max(rows)])
        with bag.messages([topic], earliest, latest + 1) as messages:
            for number, (_, _, data) in enumerate(messages, int(np.searchsorted(recorded, earliest))):
                if own := rows.pop(number, None):
                    frame = self._frame(bag, data, start + own[0])
                    for row in own:
                        out[row] = frame
        if rows:
            raise StreamtrainError(f"{bag.label} has changed, or is damaged: frames of {topic} are missing")

    def _frame(self, bag: Bag, data: bytes, step: int) -> np.ndarray:
        label, message = (
            f"{bag.label}, {self._frames.topic}, step {step}",
            bag.decoded(self._frames.topic, data),
        )
        try:
            frame = decoded_ros_image(message)
        except StreamtrainError as error:
            raise StreamtrainError(f"{label}: {error}") from None
        if (frame.shape, frame.dtype) != (self.shape[1:], self.dtype):
            raise StreamtrainError(
                f"{label} is {frame.dtype}{list(frame.shape)}, but the first frame "
                f"{self.dtype}{list(self.shape[1:])}"
            )
        return frame
