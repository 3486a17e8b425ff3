"""The names of the records in fedsim's Flower messages."""

WEIGHTS = "arrays"
CONFIG = "config"
UPDATE = "update"
METRICS = "metrics"

ROUND = "server-round"
HELD = "num-examples"
"""How many rows the client trains on in all."""
SAMPLES = "samples"
"""How many distinct rows are behind this update."""
STEPS = "steps"
