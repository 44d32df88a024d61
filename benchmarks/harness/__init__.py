"""The parts from which the scripts in benchmarks/ are made."""
