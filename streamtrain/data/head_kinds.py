"""The table of heads: what must be known about each before TensorFlow is imported.

To add a head, write its `Head` class in a new file in models/heads/, and add a row here.
"""

from dataclasses import dataclass
from typing import Literal

_PACKAGE = "streamtrain.models.heads"


@dataclass(frozen=True)
class HeadKind:
    name: str  # as in `--outputs FIELD:NAME`
    head_class: str  # `module:Class`
    labels: Literal["continuous", "classes", "flags"] = "continuous"  # classes are 0, 1, 2...; flags 0 to 1
    noise: Literal["normal", "uniform"] | None = None  # the random input of a head that samples
    noise_shape: tuple[int, ...] | None = None  # for one step. Default: the label's shape
    needs_decoder: bool = False  # it has no noise, and yet its raw output is not its prediction

    @property
    def discrete(self) -> bool:
        return self.labels != "continuous"


HEAD_KINDS = {
    kind.name: kind
    for kind in (
        HeadKind("mse", f"{_PACKAGE}.regression:MseHead"),
        HeadKind("l1", f"{_PACKAGE}.regression:L1Head"),
        HeadKind("categorical", f"{_PACKAGE}.categorical:CategoricalHead", labels="classes"),
        HeadKind("binary", f"{_PACKAGE}.binary:BinaryHead", labels="flags"),
        HeadKind("mixture", f"{_PACKAGE}.mixture:MixtureHead", noise="uniform", noise_shape=(1,)),
        HeadKind("flow", f"{_PACKAGE}.flow:FlowHead", noise="normal"),
        HeadKind("denoiser", f"{_PACKAGE}.denoiser:DenoiserHead", needs_decoder=True),
    )
}
