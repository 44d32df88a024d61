"""Goals for rollouts, taken from the ends of recorded episodes."""

from streamtrain.data.episode import as_episode_error, length_of
from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.data.reader import Reader
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.blend import blended
from streamtrain.formats.detection import open_dataset
from streamtrain.runtime.signature import Arrays, Signature
from streamtrain.settings.definitions import Settings


def read_goals(settings: Settings, signature: Signature, count: int) -> list[Arrays]:
    """Read one goal for each of `count` rollouts, cycling through the episodes of `--goals`."""
    if not settings.goals:
        return [{}] * count
    inputs = [port.name for port in signature.inputs]
    names = {name: name.removeprefix(GOAL_PREFIX) for name in inputs if name.startswith(GOAL_PREFIX)}
    if not names:
        raise StreamtrainError("--goals needs a policy that was trained with --goal")
    dataset = open_dataset(settings.goals)
    define = {name: text for name, text in settings.define.items() if name in names.values()}
    dataset = blended({"goals": dataset}, define)
    if missing := [field for field in names.values() if field not in dataset.spec]:
        raise StreamtrainError(f"--goals: {settings.goals} has no field {listing(missing)}")
    reader = Reader(dataset.loader, {field: dataset.spec[field] for field in names.values()})
    goals = []
    for key in dataset.episode_keys[:count]:
        try:
            columns = reader.open(key)
            last = length_of(columns) - 1
            goals.append({name: columns[field].read(last)[0] for name, field in names.items()})
        except Exception as error:
            raise as_episode_error(dataset.loader, key, error) from error
    return [goals[number % len(goals)] for number in range(count)]
