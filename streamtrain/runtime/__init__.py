"""Runs a deployed policy, with only NumPy and the model's runtime.

These modules are joined into each export's runner.py. So they must work on Python 3.10, which robots run,
and from the rest of streamtrain they may import only self-contained definitions in `errors`.
"""
