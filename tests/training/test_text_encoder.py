"""`--text-encoder`, with a real model from the Hugging Face Hub."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

import streamtrain as st
from streamtrain.data.sentence_model import SentenceModel
from streamtrain.planning.language import _pretrained_folder
from tests import instructed
from tests.episodes import write_npz
from tests.instructed import move_of
from tests.processes import serving

pytestmark = pytest.mark.long

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MOVES = {"open the drawer": (-1, 0), "pick up the cup": (1, 0), "wipe the table": (0, 1)}
REPHRASED = {"pull the drawer out": (-1, 0), "please grab that mug": (1, 0), "clean the desk": (0, 1)}


@pytest.fixture(scope="module")
def folder():
    try:
        return _pretrained_folder(NAME)
    except st.StreamtrainError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def test_the_embeddings_are_those_of_an_independent_implementation(folder):
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model, tokenizer = (
        SentenceModel(folder),
        tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile(),
    )
    for sentence in ("Pick up the red ball.", "öffne die Tür, 拿起杯子", "x"):
        ids = np.array([tokenizer.encode(sentence, padding=None).ids])
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        expected = session.run(None, given)[0][0].mean(axis=0)
        np.testing.assert_allclose(model(sentence)[0], expected / np.linalg.norm(expected), atol=1e-5)
    assert model("go " * 1000)[1]


def test_rephrased_instructions_work_wherever_the_policy_runs(folder, fit, tmp_path, monkeypatch):
    encoded, encode = [], SentenceModel.__call__
    monkeypatch.setattr(
        SentenceModel, "__call__", lambda self, text: encoded.append(text) or encode(self, text)
    )
    copy = shutil.copytree(folder, tmp_path / "encoder")
    demos = write_npz(tmp_path / "demos", instructed.episodes(moves=MOVES))
    settings = {"text_encoder": copy, "memory": "none", "learning_rate": 0.005, "run_dir": tmp_path / "run"}
    run = fit(demos, updates=200, **settings).run_dir
    assert sorted(text for text in encoded if text in MOVES) == sorted(MOVES)
    shutil.rmtree(copy)
    fit(demos, updates=210, resume=True, **settings)
    for kind in ("litert", "onnx"):
        st.export(run, kind, tmp_path / kind)
    with serving(tmp_path / "onnx") as server, st.connect(server.url) as remote:
        for policy in (*map(st.load_policy, (run, run / "twin.keras", tmp_path / "litert")), remote):
            encoded.clear()
            with warnings.catch_warnings(action="error"):
                for _ in range(2):
                    assert {it: move_of(policy, it) for it in MOVES | REPHRASED} == MOVES | REPHRASED
            assert len(encoded) == (0 if policy is remote else 6)
    (tmp_path / "litert" / "text_encoder" / "tokenizer.json").write_text("{}")
    with pytest.raises(st.StreamtrainError, match=r"tokenizer\.json is not the file that was exported"):
        st.load_policy(tmp_path / "litert")


def test_a_folder_that_holds_no_such_encoder_is_rejected(fit, tmp_path):
    with pytest.raises(st.StreamtrainError, match=r"cannot load the text encoder.*config\.json"):
        fit(instructed.episodes(), text_encoder=tmp_path, run_dir=tmp_path / "run")
    Path(tmp_path, "config.json").write_text(json.dumps({"model_type": "mpnet"}))
    with pytest.raises(st.StreamtrainError, match="'mpnet', and only BERT models"):
        fit(instructed.episodes(), text_encoder=tmp_path, run_dir=tmp_path / "run")
