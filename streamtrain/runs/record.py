"""The contents of run.json. The keys are a stored format: add new ones, but never rename one."""

from typing import Any, Literal, NotRequired, TypedDict

Status = Literal["running", "finished", "out of time", "interrupted", "failed"]


class Best(TypedDict):
    update: int
    value: float


class SplitSize(TypedDict):
    episodes: int
    steps: int


class DatasetRecord(TypedDict):
    fingerprint: str | None  # of the episodes' keys and values; None for an online run without demos
    train: NotRequired[SplitSize]
    val: NotRequired[SplitSize]


class AlgorithmRecord(TypedDict):
    name: str  # the command
    config: dict[str, Any]  # the algorithm's options, and the settings that it takes
    has_helper: bool  # an expert or a guide was given


class RunRecord(TypedDict, total=False):
    """A new run's record is empty, and gets its keys in three stages."""

    # From the start of training.
    format_version: int
    id: str
    status: Status
    error: str | None
    settings: dict[str, Any]  # as `Settings.to_values` gives them
    signature: dict[str, Any]  # as `Signature.to_json` gives it
    envs: list[str]
    classes: dict[str, int]  # the number of classes of each categorical output
    sources: list[str]  # the labels of mixed datasets
    fields: dict[str, Any]  # the shape and dtype of each field that is read
    columns: dict[str, list[str]]  # the order in which the named columns of the stored fields are read
    own_loader: str | None  # the class name of the user's loader
    no_loss: str | None  # the field that marks steps without a loss
    dataset: DatasetRecord
    versions: dict[str, str]
    algorithm: AlgorithmRecord  # online runs only
    encoder: str  # this and the next two: runs on embeddings only
    encoder_digest: str
    cameras: dict[str, Any]

    # Updated at each checkpoint.
    counters: dict[str, int]  # update, epoch, episodes and steps
    best: dict[str, Best]  # by "loss", "success" and "return"; for further environments, as "return@ENV"
    milestones: dict[str, int]  # the update of each
    seconds: dict[str, float]  # by activity

    # From the end.
    account: str  # a sentence that says what was trained on
    twin: Literal["checked"] | None
    peak_ram: int  # bytes
    replaced_loaders: int
