import textwrap
import threading

import pytest

import streamtrain as st
from tests.episodes import Counting, collect, run_script

HELPERS = """
import keras
import numpy as np
import streamtrain as st

class Custom(keras.layers.Layer):
    pass

def has_tensorflow():
    import sys
    return any(name.split(".")[0] in ("tensorflow", "keras") for name in sys.modules)

class Imported(st.EpisodeLoader):
    def list_episodes(self):
        return ["a", "b"]
    def load(self, key):
        return {"has_tf": np.array([has_tensorflow()])}
    def build_model(self):
        return keras.Sequential([Custom()])
"""

SCRIPT = """
import tensorflow as tf
import numpy as np
import streamtrain as st
import helpers

print("script ran")

class InScript(helpers.Imported):
    def load(self, key):
        return {"has_tf": np.array([helpers.has_tensorflow()])}
    def unused(self):
        return tf.constant(1)

class UsesTensorFlow(helpers.Imported):
    def load(self, key):
        return {"x": tf.zeros(3).numpy()}

cell = {"__name__": "__main__"}  # as a notebook runs it: there is no file to import
exec('''
import sys, numpy as np, streamtrain as st, tensorflow as tf
class InNotebook(st.EpisodeLoader):
    def list_episodes(self): return ["a", "b"]
    def load(self, key): return {"has_tf": np.array(["tensorflow" in sys.modules])}
''', cell)

for loader in (InScript(), helpers.Imported(), cell["InNotebook"]()):
    print([bool(batch["has_tf"].any()) for batch in st.EpisodeStream(st.Dataset(loader), 1, workers=2)])
try:
    list(st.EpisodeStream(st.Dataset(UsesTensorFlow()), workers=1))
except st.StreamtrainError as error:
    print(error)
"""


def test_loaders_from_scripts_modules_and_notebooks_run_without_tensorflow(tmp_path):
    (tmp_path / "helpers.py").write_text(textwrap.dedent(HELPERS))
    result = run_script(tmp_path, SCRIPT)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[:4] == ["script ran", *["[False, False]"] * 3]
    assert "uses tensorflow" in lines[4] and "workers=0" in lines[4]
    assert "script ran" not in result.stderr


def test_a_class_inside_a_function_finds_the_globals_of_its_script(tmp_path):
    done = run_script(
        tmp_path,
        """
        from typing import Any
        import numpy as np
        import streamtrain as st

        STEPS = 3

        class Demos(st.EpisodeLoader):
            def list_episodes(self):
                return ["a"]

            def load(self, key):
                class Maker:
                    steps: Any = STEPS

                return {"x": np.ones(Maker.steps)}

        print([batch["x"].shape for batch in st.EpisodeStream(st.Dataset(Demos()), workers=1)])
        """,
    )
    assert done.stdout.strip() == "[(1, 3)]", done.stderr


def test_the_attribute_that_cannot_be_sent_is_named_and_the_fix_works():
    class Locking(Counting):
        def load(self, key):
            if self.guard is None:
                self.guard = threading.Lock()
            return super().load(key)

    loader = Locking([2, 3])
    loader.guard = threading.Lock()
    with pytest.raises(st.StreamtrainError, match=r"(?s)because of Locking.guard, a lock.*self.guard = None"):
        collect(st.Dataset(loader), batch_size=1, workers=1)
    loader = Locking([2, 3])
    loader.guard = None
    assert len(collect(st.Dataset(loader), batch_size=1, workers=1)) == 2
