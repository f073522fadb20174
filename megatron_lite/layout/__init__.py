"""Who holds and does what: pure functions of the sizes, with no torch and no processes."""
