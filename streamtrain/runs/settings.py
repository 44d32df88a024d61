"""Every option of a run, defined once for `Trainer`, the flags and the config file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.runs.options import Options, option
from streamtrain.units import parse_bytes, parse_seconds

OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
DEFAULT_EPOCHS = 50

_RIVALS = (
    ("epochs", "updates"),
    ("epochs", "steps"),
    ("updates", "steps"),
    ("val_fraction", "val_split"),
    ("loader", "format"),
)
_DATA, _MODEL, _TRAINING, _RESOURCES = "data", "model", "training", "resources"
_CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Settings(Options):
    """None stands for a value that is chosen from the data. A run saves what was chosen."""

    episodes_dir: str | None = option(None, _DATA, "PATH", "a dataset's folder, or one file")
    format: str | None = option(None, _DATA, "NAME", "the on-disk format (default: detected)")
    format_options: dict[str, str] = option(
        {}, _DATA, "KEY=VALUE", "for the format or loader, as camera=wrist"
    )
    loader: str | None = option(
        None, _DATA, "FILE.py:CLASS", "your EpisodeLoader; given --episodes-dir, if any"
    )
    inputs: tuple[str, ...] = option((), _DATA, "FIELD", "what the policy sees (default: by format)")
    outputs: tuple[str, ...] = option(
        (), _DATA, "SPEC", "what it predicts, each [NAME=]FIELD[@SHIFT][:HEAD] (default: by format)"
    )
    select: tuple[str, ...] = option((), _DATA, "KEY", "use only these episodes, by key or number")
    max_episodes: int | None = option(None, _DATA, "N", "use N episodes, chosen by the seed", least=1)
    val_fraction: float | None = option(
        None,
        _DATA,
        "X",
        "share of episodes held out (default: the data's own split, or 0.1)",
        least=0,
        below=1,
    )
    train_split: str | None = option(None, _DATA, "NAME", "a split that the data names, to train on")
    val_split: str | None = option(None, _DATA, "NAME", "a split that the data names, to hold out")
    on_error: str = option("raise", _DATA, None, "at an unusable episode", choices=("raise", "skip"))
    max_skipped: float = option(0.5, _DATA, "X", "share of episodes that may be skipped", least=0, below=1)

    model: str | None = option(None, _MODEL, "FILE.py:FUNCTION", "builds your own Keras model")
    twin: str = option(
        "auto", _MODEL, "auto|none|FILE.py:FUNCTION", "derive the twin, do without, or build your own"
    )
    memory: str = option("lstm", _MODEL, None, "the recurrent layer", choices=("lstm", "gru", "none"))
    units: int = option(128, _MODEL, "N", "width of the memory", least=1)
    layers: int = option(1, _MODEL, "N", "stacked memory layers", least=1)
    dense: tuple[int, ...] = option((128,), _MODEL, "N", "widths of the vector encoder; 0 for none", least=0)
    history: int | None = option(None, _MODEL, "N", "steps of input stacked (default: 1; RLBench 4)", least=1)
    image_size: int = option(128, _MODEL, "N", "pictures are shrunk to this on their longer side", least=8)
    dropout: float = option(0.0, _MODEL, "X", "dropout before each memory layer", least=0, below=1)

    epochs: int | None = option(
        None, _TRAINING, "N", f"passes over the data (default: {DEFAULT_EPOCHS})", least=1
    )
    updates: int | None = option(None, _TRAINING, "N", "train for this many updates instead", least=1)
    steps: int | None = option(
        None, _TRAINING, "N", "or until this many steps of episodes have been seen", least=1
    )
    max_time: float | None = option(
        None,
        _TRAINING,
        "TIME",
        "end sooner after this long, as 90m; --resume goes on",
        parse=parse_seconds,
        above=0,
    )
    init_from: str | None = option(
        None, _TRAINING, "RUN[:CHECKPOINT]", "start from another run's network and weights"
    )
    batch_size: int | None = option(
        None, _TRAINING, "N", "episodes or windows per update (default: 16; with cameras 4)", least=1
    )
    window: int | None = option(
        None, _TRAINING, "N", "steps per window; 0 for whole episodes (default: 0, unless too large)", least=0
    )
    by_length: bool = option(False, _TRAINING, None, "batch episodes of similar length, for less padding")
    precision: str = option(
        "float32",
        _TRAINING,
        None,
        "of updates; weights and the twin stay float32",
        choices=("float32", "bfloat16"),
    )
    optimizer: str = option("adam", _TRAINING, None, "sgd has momentum 0.9", choices=OPTIMIZERS)
    learning_rate: float = option(1e-3, _TRAINING, "X", "at its peak", above=0)
    schedule: str = option(
        "constant", _TRAINING, None, "how the learning rate falls", choices=("constant", "cosine", "linear")
    )
    warmup: int = option(0, _TRAINING, "UPDATES", "over which the learning rate rises from zero", least=0)
    weight_decay: float | None = option(None, _TRAINING, "X", "decoupled (default: 0; adamw 0.004)", least=0)
    clip_norm: float = option(1.0, _TRAINING, "X", "largest global gradient norm; 0 for no limit", least=0)
    loss_weights: dict[str, float] = option(
        {}, _TRAINING, "NAME=X", "weight of each output (default: 1)", least=0
    )
    seed: int = option(
        0, _TRAINING, "N", "for the split, the order, augmentation and weights", least=0, below=2**32
    )

    workers: int | None = option(None, _RESOURCES, "N", "loader processes (default: by cores)", least=0)
    memory_limit: int | None = option(
        None,
        _RESOURCES,
        "SIZE",
        "for all processes, as 2GiB (default: 80% of RAM)",
        parse=parse_bytes,
        least=1,
    )
    buffer: int | None = option(
        None,
        _RESOURCES,
        "SIZE",
        "for batches loaded ahead (default: from the budget)",
        parse=parse_bytes,
        least=1,
    )
    cache: int | None = option(
        None,
        _RESOURCES,
        "SIZE",
        "for decoded episodes; 0 for none (default: where it helps)",
        parse=parse_bytes,
        least=0,
    )
    cache_dir: str | None = option(None, _RESOURCES, "DIR", "keep that cache on a disk rather than in memory")
    load_timeout: float | None = option(
        None, _RESOURCES, "TIME", "after which an episode counts as unusable", parse=parse_seconds, above=0
    )

    checkpoint_every: int | None = option(None, _CHECKPOINTS, "UPDATES", "between checkpoints", least=1)
    checkpoint_interval: float = option(
        600, _CHECKPOINTS, "TIME", "the longest between them", parse=parse_seconds, above=0
    )
    keep_checkpoints: int = option(3, _CHECKPOINTS, "N", "the newest to keep, besides the best", least=1)
    mirror: str | None = option(None, _CHECKPOINTS, "DIR", "keep a copy of the run there, at each checkpoint")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers == 0 and self.load_timeout:
            raise StreamtrainError("--load-timeout needs loader processes, so --workers must be at least 1")
        for first, second in _RIVALS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise StreamtrainError(f"give --{first} or --{second}, not both".replace("_", "-"))


def overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, less what they replace: new `updates` end the old `epochs`."""
    rivals = {
        rival for pair in _RIVALS for name, rival in (pair, pair[::-1]) if changes.get(name) is not None
    }
    return {**{name: value for name, value in base.items() if name not in rivals}, **changes}
