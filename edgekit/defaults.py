"""Default values that the library and the command line share. Importing them loads nothing else."""

CONF_THRESHOLD = 0.25  # the score above which a detection counts
DEFAULT_MAX_DROP = 0.5  # the points that INT8 may lose
MAX_DETECTIONS = 300  # in one frame
