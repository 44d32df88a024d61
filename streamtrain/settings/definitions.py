"""Every setting, defined once. One `option` gives its keyword, flag, config key and resume rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamtrain.errors import StreamtrainError, unknown
from streamtrain.settings.options import Options, Role, flag, option
from streamtrain.settings.own_objects import is_code, is_object
from streamtrain.units import parse_bytes, parse_seconds

OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
DEFAULT_EPOCHS = 50
MODEL_SUFFIXES = (".keras", ".h5")
QUICK_EPISODES = 5
DEFAULT_CONTEXT = 64

# Headings in --help.
_DATA, _MODEL, _IMAGES, _OUTPUTS = "data", "model", "images", "continuous outputs"
_TRAINING, _RESOURCES, _CHECKPOINTS = "training", "resources", "checkpoints"
_RECIPE, _COLUMNS, _LANGUAGE = "recipe", "columns of vectors", "language"
ENVIRONMENTS, ROLLOUTS = "environments", "rollouts during training"

# Sets of commands, for `commands=`.
TRAINING = frozenset({"fit", "dagger", "ppo", "dqn"})
ACTING = TRAINING | {"rollout", "collect"}  # step an environment
READING = frozenset({"fit", "dagger", "dqn", "inspect", "evaluate", "embed", "export"})  # read episodes
POOLED = (ACTING | READING) - {"export"}  # start loader or simulator processes

NETWORK, FREE, PLACEMENT = Role.NETWORK, Role.FREE, Role.PLACEMENT

# Pairs that cannot both be set. Giving one drops the other from a config file or a stored run.
EXCLUSIVE = (
    ("epochs", "updates"),
    ("epochs", "steps"),
    ("updates", "steps"),
    ("val_fraction", "val_split"),
    ("loader", "format"),
)
# Each of these settings has no meaning without another.
NEEDS = {"execute": "chunk", "ensemble": "chunk", "finetune": "encoder"}
NEEDS |= {"history_noise": "whiten", "state_dropout": "whiten"}
_QUICK = {"epochs": 2, "epoch_updates": 5, "rollout_episodes": 2}
_QUICK_UNSET = ("updates", "steps", "rollout_every")


def _optimizer(text: str) -> str:
    if is_code(text) or is_object(text):
        return text
    if text.lower() not in OPTIMIZERS:
        others = "Any other is given as FILE.py:FUNCTION, or as in keras.optimizers:Lion."
        raise StreamtrainError(f"--optimizer: {unknown('value', text.lower(), OPTIMIZERS)}\n{others}")
    return text.lower()


@dataclass(frozen=True)
class Settings(Options):
    """The settings of a run. None means unset, or chosen from the data; a run saves what was chosen."""

    # fmt: off
    episodes_dir: tuple[str, ...] = option((), _DATA, "PATH", role=FREE, commands=READING,
        help="the dataset's folder, file or URL; to mix several, give each as PATH or LABEL=PATH")
    mix: dict[str, float] = option({}, _DATA, "LABEL=X", above=0,
        help="sampling weight of each dataset in --episodes-dir (default: its size)")
    define: dict[str, str] = option({}, _DATA, "[LABEL:]NAME=FIELDS",
        inherited=True, commands=READING | TRAINING,
        help="make a field by renaming, slicing or joining others, as state=pos,vel[0:3]")
    format: str | None = option(None, _DATA, "NAME", role=FREE, commands=READING - {"export"},
        help="the dataset's file format (default: detected)")
    format_options: dict[str, str] = option({}, _DATA, "KEY=VALUE", commands=READING,
        help="options for the format's reader or for --loader, as camera=wrist")
    loader: str | None = option(None, _DATA, "FILE.py:CLASS", role=FREE, commands=READING,
        help="your own EpisodeLoader subclass; its first argument is --episodes-dir, if given")
    rate: float | None = option(None, _DATA, "HZ", above=0, role=FREE, commands={"fit", "inspect", "embed"},
        help="steps per second of episodes that do not state their rate; nothing is resampled")
    resample: float | None = option(None, _DATA, "HZ", above=0,
        commands={"fit", "inspect", "evaluate", "embed"},
        help="bring all episodes to this many steps per second, by skipping or repeating steps")
    inputs: tuple[str, ...] = option((), _DATA, "FIELD",
        role=NETWORK, commands=TRAINING | {"inspect", "embed"},
        help="the fields that the policy observes (default: depends on the format)")
    outputs: tuple[str, ...] = option((), _DATA, "SPEC", role=NETWORK, commands={"fit", "inspect"},
        help="the fields that the policy predicts, each as [NAME=]FIELD[@SHIFT][:HEAD], where HEAD is a kind "
        "of output such as mse or flow (default: depends on the format)")
    goal: tuple[str, ...] = option((), _DATA, "FIELD", role=NETWORK,
        help="fields whose value at a later step is a further input, named goal/FIELD")
    goal_frame: str = option("last", _DATA, choices=("last", "later"), inherited=True,
        help="take each --goal from the episode's last step, or from a random later step")
    trim_idle: bool = option(False, _DATA,
        help="leave out the idle steps at the start of each episode")
    quick: bool = option(False, _DATA,
        help="test the set-up in seconds, with a few episodes and a few updates")
    select: tuple[str, ...] = option((), _DATA, "KEY", commands={"fit", "inspect", "evaluate"},
        help="use only these episodes, given by key or number")
    exclude: tuple[str, ...] = option((), _DATA, "KEY", commands={"fit", "inspect"},
        help="leave out these episodes, given by key or number")
    successes_only: bool = option(False, _DATA, commands={"fit", "inspect"},
        help="leave out the episodes that the data marks as failed")
    max_episodes: int | None = option(None, _DATA, "N", least=1, commands={"fit", "evaluate"},
        help="use only N episodes, chosen at random by --split-seed")
    val_fraction: float | None = option(None, _DATA, "X", least=0, below=1,
        help="fraction of the episodes to use for validation (default: the dataset's own split, or 0.1)")
    split_seed: int | None = option(None, _DATA, "N", least=0, below=2**32, commands={"fit", "inspect"},
        help="random seed for the validation split, so that several seeds can share one (default: --seed)")
    train_split: str | None = option(None, _DATA, "NAME",
        help="the dataset's named split to train on")
    val_split: str | None = option(None, _DATA, "NAME",
        help="the dataset's named split to use for validation")
    on_error: str = option("raise", _DATA, choices=("raise", "skip"),
        role=FREE, commands=READING - {"inspect", "export"},
        help="stop at an unusable episode, or skip it")
    max_skipped: float = option(0.5, _DATA, "X", least=0, below=1, role=FREE,
        help="largest fraction of the episodes that --on-error skip may leave out")

    recipe: str | None = option(None, _RECIPE, choices=("auto", "plain"),
        role=NETWORK, inherited=False, legacy="plain", commands={"fit", "inspect"},
        help="choose the model and training settings that you do not give from the data (auto), or use fixed "
        "defaults (plain) (default: auto, unless you give such a setting)")
    effort: float | None = option(None, _RECIPE, "X", above=0,
        role=NETWORK, inherited=False, commands={"fit", "inspect"},
        help="train X times as long as --recipe auto would (default: 1)")

    text_encoder: str | None = option(None, _LANGUAGE, "NAME|DIR", role=NETWORK,
        help="a frozen sentence encoder, so that rephrased instructions work, as "
        "sentence-transformers/all-MiniLM-L6-v2 (default: a small one is learned from the data)")
    text_dropout: float = option(0.0, _LANGUAGE, "X", least=0, below=1, role=NETWORK,
        help="in training, hide the instruction in this share of the batch, which makes it optional")
    balance_tasks: bool = option(False, _LANGUAGE,
        help="train on as many steps of each task as of any other")

    model: str | None = option(None, _MODEL, "FILE.py:FUNCTION",
        role=FREE, inherited=True, commands=ACTING | {"evaluate", "export"},
        help="a function that builds your own Keras model")
    twin: str = option("auto", _MODEL, "auto|none|FILE.py:FUNCTION", role=FREE, inherited=True,
        help="derive the one-step twin from the model, make none, or build it with your function")
    memory: str = option("lstm", _MODEL, choices=("lstm", "gru", "transformer", "none"),
        role=NETWORK, commands=TRAINING,
        help="type of the layers that remember earlier steps")
    context: int | None = option(None, _MODEL, "N", least=2, most=4096, role=NETWORK, commands=TRAINING,
        help=f"steps that each layer of --memory transformer attends to (default: {DEFAULT_CONTEXT})")
    units: int = option(128, _MODEL, "N", least=1, role=NETWORK, commands=TRAINING,
        help="width of each memory layer, or of the dense layer that replaces it with --memory none")
    layers: int = option(1, _MODEL, "N", least=0, role=NETWORK, commands=TRAINING,
        help="number of stacked memory layers, or of dense ones with --memory none")
    memory_span: int | None = option(None, _MODEL, "N", least=2, role=NETWORK,
        help="initialise the recurrent layers to remember for up to N steps (default: a few steps)")
    dense: tuple[int, ...] = option((128,), _MODEL, "N", least=0, role=NETWORK, commands=TRAINING,
        help="widths of the dense layers that encode vector inputs; 0 for none")
    history: int | None = option(None, _MODEL, "N", least=1, role=NETWORK, commands=TRAINING,
        help="number of recent observations to stack as the input (default: 1; 4 for RLBench)")
    dropout: float = option(0.0, _MODEL, "X", least=0, below=1, role=NETWORK,
        help="dropout rate before each of the --layers")
    normalize: dict[str, str] = option({}, _MODEL, "FIELD=HOW",
        choices=("standard", "robust", "minmax", "none"), role=NETWORK,
        help="how to scale a field: standard, robust (standard without glitches), minmax or none; "
        "FIELD may contain * (default: standard)")
    ids: tuple[str, ...] = option((), _MODEL, "FIELD", role=NETWORK, commands=TRAINING,
        help="integer inputs that get a learned embedding, such as grid cells and ids")
    grids: tuple[str, ...] = option((), _MODEL, "FIELD", role=NETWORK, commands=TRAINING,
        help="those of --ids that are [height, width, ...] grids of cells, which get convolutions")
    id_size: int = option(8, _MODEL, "N", least=1, role=NETWORK, commands=TRAINING,
        help="width of the embedding of each integer in --ids")
    whiten: bool = option(False, _MODEL, role=NETWORK,
        help="decorrelate the columns of vector inputs, and give their --history as changes")
    history_noise: float = option(0.0, _MODEL, "X", least=0, role=NETWORK,
        help="in training, add noise of X deviations to the changes that --whiten gives")
    state_dropout: float = option(0.0, _MODEL, "X", least=0, below=1, role=NETWORK,
        help="in training, hide the vectors of --whiten in this share of the batch, so that cameras are used")

    angles: dict[str, str] = option({}, _COLUMNS, "COLUMNS=UNIT", choices=("radians", "degrees"),
        role=NETWORK,
        help="columns of inputs or outputs that are angles and may wrap, as state[4]=radians or degrees")
    quaternions: tuple[str, ...] = option((), _COLUMNS, "COLUMNS", role=NETWORK,
        help="quaternions of inputs or outputs, which may have either sign, as state[3:7]")
    two_valued: tuple[str, ...] = option((), _COLUMNS, "COLUMNS", role=NETWORK,
        help="columns of continuous outputs that take only two values, such as a gripper's, as action[6]")

    image_size: int = option(128, _IMAGES, "N", least=8, role=NETWORK, commands=TRAINING | {"embed"},
        help="shrink images to at most N pixels on their longer side")
    antialias: bool = option(True, _IMAGES, role=NETWORK, legacy=False, commands=TRAINING | {"embed"},
        help="shrink images by averaging over areas; --no-antialias samples them bilinearly, "
        "and the loaders then neither shrink nor store them (default: antialias)")
    color_contrast: bool = option(False, _IMAGES, role=NETWORK,
        help="amplify each pixel's difference from its frame's mean colour, so that small objects stand out")
    pooling: str = option("flatten", _IMAGES, choices=("flatten", "keypoints"), role=NETWORK,
        help="how the default image encoder ends: in a dense layer on its whole map, or a spatial softmax")
    batch_norm: bool = option(False, _IMAGES, role=NETWORK,
        help="add batch normalisation after the convolutions of the default image encoder")
    encoder: str | None = option(None, _IMAGES, "PRESET|FILE.keras",
        role=NETWORK, commands=TRAINING | {"embed"},
        help="a pretrained backbone for colour images: a keras-hub preset or a Keras file")
    finetune: bool = option(False, _IMAGES, role=NETWORK, commands=TRAINING,
        help="train the weights of --encoder too")
    shift: int = option(0, _IMAGES, "PIXELS", least=0, role=NETWORK,
        help="in training, shift images at random by up to this many pixels")
    crop: float | None = option(None, _IMAGES, "X", above=0.1, below=1, role=NETWORK,
        help="crop images to this fraction of each side: at random in training, else at the centre")
    jitter: float = option(0.0, _IMAGES, "X", least=0, below=1, role=NETWORK,
        help="in training, vary the colours of images at random by up to this fraction")

    chunk: int | None = option(None, _OUTPUTS, "H", least=1, below=256, role=NETWORK,
        help="predict a chunk of H future actions at each step")
    execute: int | None = option(None, _OUTPUTS, "K", least=1, role=FREE, inherited=True,
        help="actions to run from a chunk before taking the next "
        "(default: the whole chunk; 1 with --ensemble)")
    ensemble: float | None = option(None, _OUTPUTS, "M", least=0, role=FREE, inherited=True,
        help="average overlapping action chunks, giving the i-th oldest the weight exp(-M i)")
    relative_to: dict[str, str] = option({}, _OUTPUTS, "NAME=INPUT", role=NETWORK,
        help="learn an output as its difference from an input, as action=state[0:2], or only some "
        "columns, as action[0:6]=state[0:3],state[4:7]")
    decode: bool = option(False, _OUTPUTS, role=NETWORK,
        help="make model.keras give the next action, within the demonstrated range, instead of a raw chunk")
    components: int = option(5, _OUTPUTS, "N", least=1, role=NETWORK,
        help="number of Gaussians in a mixture head")
    flow_steps: int = option(10, _OUTPUTS, "N", least=1, role=NETWORK,
        help="Euler steps that a flow or denoiser head takes to compute an action")
    flow_units: int = option(256, _OUTPUTS, "N", least=1, role=NETWORK,
        help="width of a flow or denoiser head's network")
    flow_blocks: int = option(3, _OUTPUTS, "N", least=1, role=NETWORK,
        help="number of residual blocks in a flow or denoiser head's network")
    denoiser_noise: float = option(0.0, _OUTPUTS, "X", least=0, role=NETWORK,
        help="deviation of the noise that a denoiser head starts from, which is the same in every episode")
    denoiser_draws: int = option(1, _OUTPUTS, "N", least=1, role=NETWORK,
        help="noisy copies of each label that a denoiser head learns from in an update")

    epochs: int | None = option(None, _TRAINING, "N", least=1, role=FREE,
        help=f"train for N passes over the data (default: {DEFAULT_EPOCHS})")
    epoch_updates: int | None = option(None, _TRAINING, "N", least=1,
        help="count N updates as an epoch (default: one pass over the data)")
    updates: int | None = option(None, _TRAINING, "N", least=1, role=FREE,
        help="train for N gradient updates, instead of --epochs")
    steps: int | None = option(None, _TRAINING, "N", least=1, role=FREE, commands=TRAINING,
        help="train until the model has seen N episode steps, instead of --epochs")
    max_time: float | None = option(None, _TRAINING, "TIME", parse=parse_seconds, above=0,
        role=FREE, commands=TRAINING,
        help="stop training after this much time, such as 90m; --resume continues")
    patience: int | None = option(None, _TRAINING, "N", least=1, role=FREE, commands=TRAINING,
        help="stop early after N evaluations in a row that do not improve --patience-on")
    patience_on: str = option("loss", _TRAINING, choices=("loss", "success", "return"), commands=TRAINING,
        help="the figure that --patience watches: validation loss, or the success or return of rollouts")
    init_from: str | None = option(None, _TRAINING, "RUN[:CHECKPOINT]", role=FREE, commands=TRAINING,
        help="start from another run's network and weights")
    batch_size: int | None = option(None, _TRAINING, "N", least=1, commands=TRAINING | {"evaluate"},
        help="episodes or windows in a batch (default: 16; 4 with images)")
    window: int | None = option(None, _TRAINING, "N", least=0, commands=TRAINING | {"evaluate"},
        help="cut episodes into windows of N steps; 0 for whole episodes "
        "(default: 0; 32 if whole episodes of images are too large)")
    stride: int | None = option(None, _TRAINING, "N", least=1,
        help="steps between the starts of windows (default: the window length)")
    pad: bool = option(True, _TRAINING,
        help="pad a window that runs past its episode's end; --no-pad moves it back instead (default: pad)")
    burn_in: int = option(0, _TRAINING, "N", least=0, commands=TRAINING,
        help="steps before each window that fill the memory and carry no loss")
    by_length: bool = option(False, _TRAINING,
        help="batch episodes of similar length together, for less padding")
    precision: str = option("float32", _TRAINING, choices=("float32", "bfloat16"),
        help="number type for training computations; weights and the twin stay float32")
    optimizer: str = option("adam", _TRAINING, "|".join((*OPTIMIZERS, "FILE.py:FUNCTION")), parse=_optimizer,
        role=NETWORK, inherited=False, commands=TRAINING,
        help="the optimiser, or a function that returns a Keras one; sgd uses a momentum of 0.9")
    optimizer_options: dict[str, str] = option({}, _TRAINING, "KEY=VALUE", commands=TRAINING,
        help="arguments of the Keras optimiser, as momentum=0.8, epsilon=1e-5 or betas=0.9,0.95")
    learning_rate: float = option(1e-3, _TRAINING, "X", above=0, commands=TRAINING,
        help="the peak learning rate, which --warmup and --schedule scale")
    schedule: str = option("constant", _TRAINING, choices=("constant", "cosine", "linear"), commands=TRAINING,
        help="how the learning rate decays over the run")
    warmup: int = option(0, _TRAINING, "UPDATES", least=0, commands=TRAINING,
        help="updates over which the learning rate rises from zero")
    weight_decay: float | None = option(None, _TRAINING, "X", least=0, commands=TRAINING,
        help="decoupled weight decay (default: 0; 0.004 with adamw)")
    clip_norm: float = option(1.0, _TRAINING, "X", least=0, commands=TRAINING,
        help="clip gradients to this global norm; 0 for no clipping")
    ema: float | None = option(None, _TRAINING, "DECAY", above=0, below=1,
        help="evaluate and save a moving average of the weights with this decay, such as 0.999")
    loss: tuple[str, ...] = option((), _TRAINING, "[NAME=]FILE.py:FUNCTION",
        help="your own loss for the output NAME, as a function of (y_true, y_pred) or a Keras name")
    metrics: tuple[str, ...] = option((), _TRAINING, "[NAME=]FILE.py:FUNCTION",
        help="further metrics for the output NAME, each given as for --loss")
    use_compiled: bool = option(False, _TRAINING,
        help="train with the loss, metrics and optimiser that your --model was compiled with")
    loss_weights: dict[str, float] = option({}, _TRAINING, "NAME=X", least=0,
        help="weight of each output in the loss (default: 1)")
    seed: int = option(0, _TRAINING, "N", least=0, below=2**32, commands=TRAINING | {"demo"},
        help="random seed for the validation split, batch order, augmentation and initial weights")

    env: tuple[str, ...] = option((), ENVIRONMENTS, "ID", commands=ACTING,
        help="the environments to act in, each a Gymnasium id or FILE.py:FUNCTION; or data, for the one "
        "that robomimic files name")
    env_options: dict[str, Any] = option({}, ENVIRONMENTS, "KEY=VALUE", commands=ACTING,
        help="keyword arguments for creating each environment")
    observations: dict[str, str] = option({}, ENVIRONMENTS, "INPUT=FIELDS", commands=ACTING,
        help="where each policy input is in the environment's observation, as state=observation[0:4] "
        "(default: matched by name)")
    action: str | None = option(None, ENVIRONMENTS, "OUTPUTS", commands={"fit", "rollout", "collect"},
        help="the policy outputs that make up the environment's action, as arm,grip")
    goals: str | None = option(None, ENVIRONMENTS, "PATH", commands={"fit", "rollout"},
        help="recorded episodes whose last steps serve in turn as the goals of rollouts")
    instruction: str | None = option(None, ENVIRONMENTS, "TEXT", commands={"fit", "rollout", "collect"},
        help="the instruction for a policy that takes one (default: the environment's own)")
    horizon: int | None = option(None, ENVIRONMENTS, "N", least=1, commands=ACTING,
        help="end an episode after N steps (default: the environment's limit, or 10,000)")
    success: tuple[str, ...] = option((), ENVIRONMENTS, "[NAME=]RULE", commands=ACTING,
        help="what counts as success: an info key, or a test such as 'return>=475' "
        "(default: the info key is_success or success, or else the environment's reward threshold)")
    stop_on_success: bool = option(False, ENVIRONMENTS, commands=ACTING,
        help="end an episode as soon as the first --success rule is met")
    env_errors: tuple[str, ...] = option((), ENVIRONMENTS, "CLASS", commands=ACTING,
        help="exception classes of the environment that end only their episode, not the command")
    parallel: int = option(16, ENVIRONMENTS, "N", least=1, commands=ACTING,
        help="number of episodes to run at once, as one batch for the policy")
    videos: int = option(0, ENVIRONMENTS, "N", least=0, role=FREE, commands=ACTING - {"collect"},
        help="record a video of the first N rollout episodes")
    combine_videos: bool = option(False, ENVIRONMENTS, role=FREE, commands=ACTING - {"collect"},
        help="put an environment's --videos in one file, one episode after another")
    frame_skip: int = option(1, ENVIRONMENTS, "N", least=1, role=FREE, commands=ACTING - {"collect"},
        help="put only every N-th step in the videos")

    rollout_episodes: int = option(20, ROLLOUTS, "N", least=1, commands=TRAINING,
        help="episodes to run in each --env at every evaluation")
    rollout_every: int | None = option(None, ROLLOUTS, "UPDATES", least=1, role=FREE, commands=TRAINING,
        help="updates between rollouts (default: a fifth of the run)")
    rollout_at: tuple[int, ...] = option((), ROLLOUTS, "UPDATE", least=0, role=FREE, commands=TRAINING,
        help="run rollouts at these updates instead of each fifth of the run, and at its start and end")
    rollout_seed: int = option(500_000, ROLLOUTS, "N", least=0, below=2**31, commands=TRAINING,
        help="seed of the first episode of the rollouts during training")
    save_rollouts: bool = option(False, ROLLOUTS, role=FREE, commands=TRAINING,
        help="save the episodes of those rollouts under RUN/rollouts, as files that fit reads")

    workers: int | None = option(None, _RESOURCES, "N", least=0, role=FREE, commands=POOLED | {"demo"},
        help="number of loader or simulator processes; 0 uses the main process (default: depends on cores)")
    distribute: str = option("auto", _RESOURCES, choices=("auto", "slurm", "none"), role=PLACEMENT,
        help="train on all GPUs and the machines in TF_CONFIG (auto), on srun's tasks, or on one device")
    cpu_only: bool = option(False, _RESOURCES, role=PLACEMENT, commands=TRAINING,
        help="do not use any GPU")
    compile: bool = option(True, _RESOURCES, legacy=False,
        help="compile the whole update with XLA where that is faster: for windows, with neither cameras nor "
        "recurrent layers (default: compile)")
    deterministic: bool = option(False, _RESOURCES, commands=TRAINING,
        help="use only deterministic GPU kernels, which are slower, so that runs and resumes repeat exactly")
    memory_limit: int | None = option(None, _RESOURCES, "SIZE", parse=parse_bytes, least=1,
        role=FREE, commands=TRAINING,
        help="RAM budget for all processes of the run, such as 2GiB (default: 80% of RAM)")
    buffer: int | None = option(None, _RESOURCES, "SIZE", parse=parse_bytes, least=1,
        role=FREE, commands=TRAINING,
        help="RAM for prefetched batches (default: a part of the RAM budget)")
    cache: int | None = option(None, _RESOURCES, "SIZE", parse=parse_bytes, least=0, role=FREE,
        help="size of this run's cache of decoded episodes; 0 for none, and for nothing kept between runs "
        "(default: used where it helps)")
    cache_dir: str | None = option(None, _RESOURCES, "DIR", role=FREE,
        help="keep the cache of decoded episodes in this folder instead of in RAM")
    trace_loaders: bool = option(False, _RESOURCES, role=FREE, commands=TRAINING,
        help="list in RUN/loaders.csv each episode that is loaded, with its process, time and queue depth")
    load_timeout: float | None = option(None, _RESOURCES, "TIME", parse=parse_seconds, above=0,
        role=FREE, commands=POOLED,
        help="give up on an episode whose loading or simulator step takes longer than this")

    checkpoint_every: int | None = option(None, _CHECKPOINTS, "UPDATES", least=1,
        role=FREE, commands=TRAINING,
        help="updates between checkpoints")
    checkpoint_interval: float = option(600, _CHECKPOINTS, "TIME", parse=parse_seconds, above=0,
        role=FREE, commands=TRAINING,
        help="longest time between checkpoints, in seconds or as 10m")
    keep_checkpoints: int = option(3, _CHECKPOINTS, "N", least=1, role=FREE, commands=TRAINING,
        help="number of recent checkpoints to keep, besides the best ones and milestones")
    mirror: str | None = option(None, _CHECKPOINTS, "DIR", role=FREE, commands=TRAINING,
        help="copy the run folder at each checkpoint to DIR, or to an address such as s3://bucket/run")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers == 0 and self.load_timeout:
            raise StreamtrainError("--load-timeout needs loader processes, so --workers must be at least 1")
        for first, second in EXCLUSIVE:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise StreamtrainError(f"give {flag(first)} or {flag(second)}, not both")
        for name, needed in NEEDS.items():
            if getattr(self, name) != getattr(Settings, name) and not getattr(self, needed):
                raise StreamtrainError(f"{flag(name)} needs {flag(needed)}")
        if self.chunk and (self.execute or 0) > self.chunk:
            raise StreamtrainError(f"cannot --execute {self.execute} steps of a --chunk of {self.chunk}")
        if self.context and self.memory != "transformer":
            raise StreamtrainError("--context needs --memory transformer")
        if not self.layers and (self.memory != "none" or self.dropout):
            raise StreamtrainError(
                "--layers 0 leaves no layer for --memory or --dropout. Give --memory none or --layers 1. "
                "To add memory to an automatic run, give --recipe auto --memory gru and no config file."
            )

    @property
    def splitting_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def is_weighted(self) -> bool:
        """Whether episodes are sampled by weight, rather than each once in an epoch."""
        return len(self.mix) > 1 or self.balance_tasks

    @property
    def lead(self) -> int:
        """Steps to read before a window: the burn-in, and the history of its first observation."""
        return self.burn_in + (self.history or 1) - 1


def settings_of(command: str) -> list[str]:
    """The names of the settings that a command takes."""
    return [name for name, rule in Settings.rules().items() if command in rule.commands]


def in_group(group: str) -> list[str]:
    """The names of the settings under one heading of --help."""
    return [name for name, rule in Settings.rules().items() if rule.group == group]


def recipe_settings() -> list[str]:
    """The model, sampling and training settings. Giving one makes `plain` the default recipe."""
    names = (name for group in (_MODEL, _COLUMNS, _IMAGES, _OUTPUTS, _TRAINING) for name in in_group(group))
    return [name for name in names if name not in ("seed", "max_time", "metrics")]


def overruled_by_quick(given: Mapping[str, Any]) -> list[str]:
    """The given settings that `quick` replaces."""
    return [
        name for name in (*_QUICK, *_QUICK_UNSET, "effort", "max_episodes") if given.get(name) is not None
    ]


def quick_settings(settings: Settings) -> Settings:
    """Shorten the run to a few seconds if `quick` is set, whatever length was given."""
    if not settings.quick:
        return settings
    return Settings.from_values(settings.to_values() | dict.fromkeys(_QUICK_UNSET) | _QUICK)
