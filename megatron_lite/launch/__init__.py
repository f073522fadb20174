"""Who this process is within its job, and how the ranks find each other and fail together."""
