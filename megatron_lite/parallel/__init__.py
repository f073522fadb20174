"""Process groups, collectives, parameter specs, and each kind of parallelism."""
