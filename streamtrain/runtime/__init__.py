"""What a deployed policy needs: NumPy and nothing else."""
