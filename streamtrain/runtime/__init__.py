"""What a deployed policy needs: NumPy and its runtime.

These modules are joined into the runner.py of each export. So they keep to Python 3.10, which robots run,
and import nothing else of streamtrain than plain definitions from `errors`.
"""
