"""Acting in Gymnasium environments."""
