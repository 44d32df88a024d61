"""The work behind `inspect`, `evaluate`, `embed`, `rollout` and `collect`."""
