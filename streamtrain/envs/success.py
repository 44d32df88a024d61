"""What counts as success in an episode."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamtrain.envs.mapping import flat
from streamtrain.errors import StreamtrainError

_RULE = re.compile(
    r"(?:(?P<name>[^=<>!]+)=(?!=))?(?P<key>[^=<>!]+?)\s*(?:(?P<test>[<>]=?|==)\s*(?P<bar>\S+))?"
)
_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "": operator.ne,
}
_DEFAULT_KEYS = ("is_success/task", "is_success", "success")
OF_THE_WHOLE = ("return", "length")
NO_MEASURE = "the environment does not say what success is. Give a rule, such as --success 'return>0'."


class Rule(NamedTuple):
    name: str
    key: str
    test: str = ""  # none: the value is true
    bar: float = 0.0


def parse_rules(texts: Sequence[str]) -> list[Rule]:
    rules: list[Rule] = []
    for text in texts:
        try:
            if not (match := _RULE.fullmatch(text.strip())):
                raise ValueError
            name = match["name"] or ("success" if match["test"] and not rules else match[0])
            rules.append(
                Rule(name, match["key"].removeprefix("info/"), match["test"] or "", float(match["bar"] or 0))
            )
        except ValueError:
            raise StreamtrainError(
                f"--success: cannot read {text!r}. Write [NAME=]KEY, or [NAME=]KEY>=NUMBER, where KEY "
                "is in the environment's info, or is return, reward, length, terminated or truncated."
            ) from None
    if len({rule.name for rule in rules}) < len(rules):
        raise StreamtrainError("--success: two rules have the same name")
    return rules


class SuccessTracker:
    """Follows one episode. A rule is met if it holds at any step; one on return or length, if at the end.

    With no rules, it goes by the usual keys of `info`, or else by the environment's own `threshold`.

    Attributes:
        met: by name, the first being what is meant by success. A rule whose key has not been seen is absent.
    """

    def __init__(self, rules: Sequence[Rule], threshold: float | None) -> None:
        self.met: dict[str, bool] = {}
        self.keys_seen: set[str] = set()
        self._rules = rules
        self._threshold = threshold

    def note(self, info: Mapping[str, Any], facts: Mapping[str, float], ended: bool) -> None:
        values: dict[str, Any] = {**dict(flat(info, "")), **facts}
        self.keys_seen.update(values)
        for rule in self._rules or self._default(values, ended):
            if rule.key in values:
                counts = ended or rule.key not in OF_THE_WHOLE
                holds = (
                    counts
                    and np.size(values[rule.key]) > 0
                    and bool(np.all(_TESTS[rule.test](values[rule.key], rule.bar)))
                )
                self.met[rule.name] = self.met.get(rule.name, False) or holds

    @property
    def succeeded(self) -> bool:
        return self.met.get(self._rules[0].name if self._rules else "success", False)

    def _default(self, values: Mapping[str, Any], ended: bool) -> list[Rule]:
        if main := next((key for key in _DEFAULT_KEYS if key in values), None):
            others = [key for key in values if key.startswith("is_success/") and key != main]
            return [Rule("success", main), *(Rule(key.partition("/")[2], key) for key in others)]
        if ended and not self.met and self._threshold is not None:
            return [Rule("success", "return", ">=", self._threshold)]
        return []
