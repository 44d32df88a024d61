"""From a run to a checked folder that runs on the robot."""
