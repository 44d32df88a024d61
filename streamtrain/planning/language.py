"""Chooses whether a run takes the instruction, and how each of its text inputs is encoded."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from streamtrain.data.dataset import Dataset
from streamtrain.data.fields import Spec
from streamtrain.data.sentence_model import POOLING_FILE, SENTENCE_FILES, SENTENCE_FOLDER, SentenceModel
from streamtrain.data.text import TextCoding, TextEncoder, split_words
from streamtrain.errors import StreamtrainError, require, shell_word, warn
from streamtrain.planning.texts import Tasks, Texts
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.observations import text_encoders
from streamtrain.runtime.signature import Signature
from streamtrain.settings.definitions import Settings
from streamtrain.storage.atomic import atomic_file
from streamtrain.stream.pool import Pool

_MOST_WORDS, _LEAST_CAPACITY = 8192, 256
_MOST_TOKENS, _SPARE_TOKENS = 64, 4


def stored_encoders(run: RunFolder) -> dict[str, TextEncoder]:
    return text_encoders(Signature.from_json(run.record["signature"]), run.path)


def choose_encoders(
    pool: Pool,
    texts: Texts,
    train: Dataset,
    names: Collection[str],
    settings: Settings,
    earlier: RunFolder | None,
    is_resumed: bool,
) -> dict[str, TextEncoder]:
    """The encoder of each named text field. That of an `earlier` run is kept, so that its weights fit."""
    known, encoders = stored_encoders(earlier) if earlier else {}, {}
    for name in names:
        sentences = Counter(it for own in texts.sentences(train, name, pool).values() for it in own)
        texts.warn_of_gaps(train, name)
        if name in known and (is_resumed or known[name].coding.encoder):
            encoder = known[name]
        elif settings.text_encoder:
            folder = _pretrained_folder(settings.text_encoder)
            encoder = TextEncoder(
                TextCoding(SentenceModel(folder).size, encoder=settings.text_encoder), folder
            )
        else:
            encoder = TextEncoder(_learned_coding(sentences, known[name].coding if name in known else None))
        for sentence in sentences:
            encoder.keep(sentence)
        _warn_of_losses(name, sentences, encoder)
        encoders[name] = encoder
    return encoders


def _learned_coding(sentences: Mapping[str, int], earlier: TextCoding | None) -> TextCoding:
    """The commonest words come first. Spare rows and tokens are for new words, as after `--init-from`."""
    counts, longest = Counter[str](), 0
    for sentence, episodes in sentences.items():
        words = split_words(sentence)
        counts.update(dict.fromkeys(words, episodes))
        longest = max(longest, len(words))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    coding = earlier or TextCoding(
        min(longest + _SPARE_TOKENS, _MOST_TOKENS),
        (),
        min(max(2 * len(ranked), _LEAST_CAPACITY), _MOST_WORDS),
    )
    return replace(coding, words=tuple(dict.fromkeys([*coding.words, *ranked]))[: coding.capacity])


def _warn_of_losses(name: str, sentences: Iterable[str], encoder: TextEncoder) -> None:
    if lossy := [it for it in sentences if encoder(it).complaint]:
        warn(
            f"{len(lossy):,} instruction(s) in {name!r} are not used whole. "
            f"The first, {lossy[0][:60]!r}, {encoder(lossy[0]).complaint}"
        )


def _pretrained_folder(name: str) -> Path:
    """A local folder as it is, or else a model from the Hugging Face Hub, which is downloaded."""
    purpose = f"--text-encoder {name}"
    for module in ("tokenizers", "safetensors"):
        require(module, "pretrained", purpose)
    if os.path.exists(name):
        return Path(name)
    hub = require("huggingface_hub", "pretrained", purpose)
    try:
        patterns = [*SENTENCE_FILES, POOLING_FILE]
        return Path(hub.snapshot_download(name.removeprefix("hf://"), allow_patterns=patterns))
    except Exception as error:  # the hub and the network raise many kinds
        raise StreamtrainError(
            f"{purpose} is not a folder, and cannot be downloaded from the Hugging Face Hub: "
            f"{str(error).strip()[:400]}"
        ) from error


def copy_encoder(encoders: Mapping[str, TextEncoder], target: Path) -> None:
    """Put the pretrained encoder, if there is one, in a run folder or an export that lacks it."""
    source = next((it.folder for it in encoders.values() if it.coding.encoder), None)
    for name in (*SENTENCE_FILES, POOLING_FILE):
        if source and (source / name).exists() and not (target / SENTENCE_FOLDER / name).exists():
            with atomic_file(target / SENTENCE_FOLDER / name) as temporary:
                shutil.copyfile(source / name, temporary)


def warn_if_left_out(instruction: str | None, tasks: Tasks, inputs: Collection[str]) -> None:
    if instruction and instruction not in inputs and (count := len(set(tasks.values()))) > 1:
        warn(
            f"the episodes have {count:,} different instructions in {instruction!r}, which is not an input, "
            f"so the policy cannot know which task it is asked to do. To use it, give --inputs "
            f"{' '.join(map(shell_word, [*inputs, instruction]))}"
        )


def check_text_inputs(signature: Signature, names: Collection[str], spec: Spec) -> None:
    """Reject other episodes that lack one of a policy's named text inputs, or warn if it is optional."""
    for port in signature.inputs:
        if port.name in names and not (port.name in spec and spec[port.name].is_text):
            problem = f"the episodes have no text field {port.name!r}"
            if not port.optional:
                raise StreamtrainError(
                    f"{problem}. Name theirs, as --define {shell_word(f'{port.name}=FIELD')}."
                )
            warn(f"{problem}, so the policy gets no instruction")
