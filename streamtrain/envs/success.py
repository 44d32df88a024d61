"""Decides whether an episode succeeded, by `--success` rules or by the environment's own signals."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamtrain.envs.mapping import flat_arrays
from streamtrain.errors import StreamtrainError

_RULE = re.compile(
    r"(?:(?P<name>[^=<>!]+)=(?!=))?(?P<key>[^=<>!]+?)\s*(?:(?P<comparison>[<>]=?|==)\s*(?P<value>\S+))?"
)
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "": operator.ne,
}
_DEFAULT_KEYS = ("is_success/task", "is_success", "success")
WHOLE_EPISODE_KEYS = ("return", "length")
NO_SUCCESS_RULE = "the environment does not say what success is. Give a rule, such as --success 'return>0'."


class Rule(NamedTuple):
    name: str
    key: str
    comparison: str = ""  # empty: the key's value must be true
    value: float = 0.0


def parse_rules(texts: Sequence[str]) -> list[Rule]:
    rules: list[Rule] = []
    for text in texts:
        try:
            if not (match := _RULE.fullmatch(text.strip())):
                raise ValueError
            name = match["name"] or ("success" if match["comparison"] and not rules else match[0])
            key = match["key"].removeprefix("info/")
            rules.append(Rule(name, key, match["comparison"] or "", float(match["value"] or 0)))
        except ValueError:
            raise StreamtrainError(
                f"--success: cannot read {text!r}. Write [NAME=]KEY, or [NAME=]KEY>=NUMBER, where KEY "
                "is in the environment's info, or is return, reward, length, terminated or truncated."
            ) from None
    if len({rule.name for rule in rules}) < len(rules):
        raise StreamtrainError("--success: two rules have the same name")
    return rules


class SuccessTracker:
    """Checks the success rules in one episode. A rule is met if it holds at any step.

    Rules on return or length are checked only at the end. With no rules, the common success keys of `info`
    are used, or else the environment's reward `threshold`.
    """

    def __init__(self, rules: Sequence[Rule], threshold: float | None) -> None:
        self.met: dict[str, bool] = {}  # by rule name, once its key has appeared; the first one decides
        self.keys_seen: set[str] = set()
        self._rules = rules
        self._threshold = threshold

    def update(self, info: Mapping[str, Any], step_values: Mapping[str, float], ended: bool) -> None:
        values: dict[str, Any] = {**dict(flat_arrays(info, "")), **step_values}
        self.keys_seen.update(values)
        for rule in self._rules or self._default_rules(values, ended):
            if rule.key in values:
                found, compare = values[rule.key], _COMPARISONS[rule.comparison]
                applies = (ended or rule.key not in WHOLE_EPISODE_KEYS) and np.size(found) > 0
                holds = applies and bool(np.all(compare(found, rule.value)))
                self.met[rule.name] = self.met.get(rule.name, False) or holds

    @property
    def succeeded(self) -> bool:
        return self.met.get(self._rules[0].name if self._rules else "success", False)

    def _default_rules(self, values: Mapping[str, Any], ended: bool) -> list[Rule]:
        if main := next((key for key in _DEFAULT_KEYS if key in values), None):
            others = [key for key in values if key.startswith("is_success/") and key != main]
            return [Rule("success", main), *(Rule(key.partition("/")[2], key) for key in others)]
        if ended and not self.met and self._threshold is not None:
            return [Rule("success", "return", ">=", self._threshold)]
        return []
