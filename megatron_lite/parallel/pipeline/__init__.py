"""Pipeline parallelism: schedules as pure lists, and the executor that runs them."""
