"""The parts of throughput.py and training.py."""
