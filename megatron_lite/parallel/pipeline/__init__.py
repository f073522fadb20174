"""Pipeline parallelism: the schedules, as pure lists of actions. `step/executor.py` runs them."""
