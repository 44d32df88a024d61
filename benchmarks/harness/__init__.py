"""Code shared by the scripts in benchmarks/."""
