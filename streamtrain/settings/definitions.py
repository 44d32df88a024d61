"""Every option of a run, defined once for `Trainer`, the flags and the config file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.settings.options import Options, flag, option
from streamtrain.units import parse_bytes, parse_seconds

OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
DEFAULT_EPOCHS = 50
MODEL_SUFFIXES = (".keras", ".h5")

_RIVALS = (
    ("epochs", "updates"),
    ("epochs", "steps"),
    ("updates", "steps"),
    ("val_fraction", "val_split"),
    ("loader", "format"),
)
_NEEDS = {"execute": "chunk", "ensemble": "chunk", "finetune": "encoder"}
_DATA, _MODEL, _TRAINING, _RESOURCES = "data", "model", "training", "resources"
_HEADS, _IMAGES, CHECKPOINTS = "continuous outputs", "images", "checkpoints"
ENVIRONMENTS, ROLLOUTS = "environments", "rollouts during training"
_QUICK = {"epochs": 2, "epoch_updates": 5, "rollout_episodes": 2}
QUICK_EPISODES = 5


@dataclass(frozen=True)
class Settings(Options):
    """None stands for a value that is chosen from the data. A run saves what was chosen."""

    episodes_dir: tuple[str, ...] = option(
        (), _DATA, "PATH", "a dataset's folder, or one file; several are mixed, each as PATH or LABEL=PATH"
    )
    mix: dict[str, float] = option({}, _DATA, "LABEL=X", "weight of each source (default: its size)", above=0)
    define: dict[str, str] = option(
        {}, _DATA, "[LABEL:]NAME=FIELDS", "rename, slice or join fields, as state=pos,vel[0:3]"
    )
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
    goal: tuple[str, ...] = option((), _DATA, "FIELD", "also see this field at a later step, as goal/FIELD")
    goal_frame: str = option("last", _DATA, None, "which step that is", choices=("last", "later"))
    trim_idle: bool = option(False, _DATA, None, "leave out the idle steps at the start of each episode")
    quick: bool = option(False, _DATA, None, "try the set-up on a few episodes, with a few updates")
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
    dropout: float = option(0.0, _MODEL, "X", "dropout before each memory layer", least=0, below=1)

    normalize: dict[str, str] = option(
        {},
        _MODEL,
        "FIELD=HOW",
        "standard (the default), minmax or none; FIELD may hold *",
        choices=("standard", "minmax", "none"),
    )
    ids: tuple[str, ...] = option((), _MODEL, "FIELD", "integer inputs to embed, such as grids and ids")
    id_size: int = option(8, _MODEL, "N", "width of each integer's embedding", least=1)

    image_size: int = option(128, _IMAGES, "N", "they are shrunk to this on their longer side", least=8)
    encoder: str | None = option(
        None, _IMAGES, "PRESET|FILE.keras", "a pretrained backbone for colour images"
    )
    finetune: bool = option(False, _IMAGES, None, "train that backbone too")
    shift: int = option(0, _IMAGES, "PIXELS", "shift them at random by up to this, in training", least=0)
    crop: float | None = option(
        None,
        _IMAGES,
        "X",
        "share of each side to keep: at random in training, else central",
        above=0.1,
        below=1,
    )
    jitter: float = option(
        0.0, _IMAGES, "X", "vary their colours by up to this share, in training", least=0, below=1
    )

    chunk: int | None = option(None, _HEADS, "H", "predict this many steps at once", least=1, below=256)
    execute: int | None = option(
        None, _HEADS, "K", "and plan again after this many (default: H; with --ensemble 1)", least=1
    )
    ensemble: float | None = option(
        None, _HEADS, "M", "average overlapping chunks, the i-th oldest with weight exp(-M i)", least=0
    )
    relative_to: dict[str, str] = option(
        {}, _HEADS, "NAME=INPUT", "learn an output as its difference from an input, as action=state[0:2]"
    )
    components: int = option(5, _HEADS, "N", "Gaussians of a mixture head", least=1)
    flow_steps: int = option(10, _HEADS, "N", "Euler steps of a flow head", least=1)
    flow_units: int = option(256, _HEADS, "N", "width of its network", least=1)
    flow_blocks: int = option(3, _HEADS, "N", "residual blocks in its network", least=1)

    epochs: int | None = option(
        None, _TRAINING, "N", f"passes over the data (default: {DEFAULT_EPOCHS})", least=1
    )
    epoch_updates: int | None = option(None, _TRAINING, "N", "make an epoch N updates, not a pass", least=1)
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
    patience: int | None = option(None, _TRAINING, "N", "stop after N results that are no better", least=1)
    patience_on: str = option(
        "loss",
        _TRAINING,
        None,
        "the held-out loss, or a result of rollouts",
        choices=("loss", "success", "return"),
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
    stride: int | None = option(None, _TRAINING, "N", "steps between windows (default: no overlap)", least=1)
    pad: bool = option(True, _TRAINING, None, "let windows run over an episode's end, or move them back")
    burn_in: int = option(0, _TRAINING, "N", "earlier steps before each window, with no loss", least=0)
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
    ema: float | None = option(
        None,
        _TRAINING,
        "DECAY",
        "evaluate and save a moving average of the weights, as 0.999",
        above=0,
        below=1,
    )
    loss_weights: dict[str, float] = option(
        {}, _TRAINING, "NAME=X", "weight of each output (default: 1)", least=0
    )
    seed: int = option(
        0, _TRAINING, "N", "for the split, the order, augmentation and weights", least=0, below=2**32
    )

    env: tuple[str, ...] = option((), ENVIRONMENTS, "ID", "Gymnasium ids, or FILE.py:FUNCTION, to act in")
    env_options: dict[str, Any] = option({}, ENVIRONMENTS, "KEY=VALUE", "keywords for making them")
    observations: dict[str, str] = option(
        {}, ENVIRONMENTS, "INPUT=FIELDS", "where each input is, as state=observation[0:4] (default: by name)"
    )
    action: str | None = option(None, ENVIRONMENTS, "OUTPUTS", "the outputs to act with, as arm,grip")
    goals: str | None = option(None, ENVIRONMENTS, "PATH", "episodes whose last steps are the goals, in turn")
    horizon: int | None = option(None, ENVIRONMENTS, "N", "most steps (default: the environment's)", least=1)
    success: tuple[str, ...] = option(
        (), ENVIRONMENTS, "[NAME=]RULE", "an info key, or a test such as 'return>=475' (default: is_success)"
    )
    stop_on_success: bool = option(False, ENVIRONMENTS, None, "end an episode when the first rule is met")
    env_errors: tuple[str, ...] = option((), ENVIRONMENTS, "CLASS", "exceptions that only end their episode")
    parallel: int = option(16, ENVIRONMENTS, "N", "episodes side by side, in one batch", least=1)
    videos: int = option(0, ENVIRONMENTS, "N", "film the first N episodes", least=0)
    frame_skip: int = option(1, ENVIRONMENTS, "N", "film every N-th step", least=1)

    rollout_episodes: int = option(20, ROLLOUTS, "N", "in each --env, each time", least=1)
    rollout_every: int | None = option(
        None, ROLLOUTS, "UPDATES", "between them (default: a fifth of the run)", least=1
    )
    rollout_at: tuple[int, ...] = option(
        (), ROLLOUTS, "UPDATE", "or at these; always at the start and the end", least=0
    )
    rollout_seed: int = option(500_000, ROLLOUTS, "N", "of the first episode", least=0, below=2**31)

    workers: int | None = option(
        None, _RESOURCES, "N", "loader or simulator processes (default: by cores)", least=0
    )
    distribute: str = option(
        "auto",
        _RESOURCES,
        None,
        "over all GPUs and the machines of TF_CONFIG; over the tasks of srun; or not at all",
        choices=("auto", "slurm", "none"),
    )
    cpu_only: bool = option(False, _RESOURCES, None, "leave the GPUs alone")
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

    checkpoint_every: int | None = option(None, CHECKPOINTS, "UPDATES", "between checkpoints", least=1)
    checkpoint_interval: float = option(
        600, CHECKPOINTS, "TIME", "the longest between them", parse=parse_seconds, above=0
    )
    keep_checkpoints: int = option(3, CHECKPOINTS, "N", "the newest to keep, besides the best", least=1)
    mirror: str | None = option(None, CHECKPOINTS, "DIR", "keep a copy of the run there, at each checkpoint")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers == 0 and self.load_timeout:
            raise StreamtrainError("--load-timeout needs loader processes, so --workers must be at least 1")
        for first, second in _RIVALS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise StreamtrainError(f"give --{first} or --{second}, not both".replace("_", "-"))
        for name, needed in _NEEDS.items():
            if (
                getattr(self, name) is not None
                and getattr(self, name) is not False
                and not getattr(self, needed)
            ):
                raise StreamtrainError(f"{flag(name)} needs {flag(needed)}")
        if self.chunk and (self.execute or 0) > self.chunk:
            raise StreamtrainError(f"cannot --execute {self.execute} steps of a --chunk of {self.chunk}")

    @property
    def lead(self) -> int:
        """Steps before a window: the burn-in, and the real history of its first frames."""
        return self.burn_in + (self.history or 1) - 1


def in_group(group: str) -> list[str]:
    return [field.name for field in fields(Settings) if field.metadata["rule"].group == group]


def quick_settings(settings: Settings) -> Settings:
    """With `quick`, the settings of a trial that takes seconds."""
    if not settings.quick:
        return settings
    unset = dict.fromkeys(("updates", "steps", "rollout_every"))
    return Settings.from_values(settings.to_values() | unset | _QUICK)


def overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, less what they replace: new `updates` end the old `epochs`."""
    rivals = {
        rival for pair in _RIVALS for name, rival in (pair, pair[::-1]) if changes.get(name) is not None
    }
    return {**{name: value for name, value in base.items() if name not in rivals}, **changes}
