"""These tests need the cluster that run.sh makes, and are collected only inside it."""

import os

collect_ignore_glob = [] if os.environ.get("TEST_CLUSTER") else ["test_*.py"]
