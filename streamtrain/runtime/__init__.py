"""Runs a deployed policy, with only NumPy and the model's runtime.

These modules are joined into each export's runner.py. So they must work on Python 3.10, which robots run,
and no two may define the same name. From the rest of streamtrain they may import only self-contained
definitions in `errors`, and the modules that `exporting/runner.py` lists.
"""
