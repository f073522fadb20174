"""The optimizer, its update rules, the loss scaler and the learning-rate schedule.

Read `optimizer.py`, `update_rule.py` and `adamw.py` first. `muon.py` and `apex_adamw.py` can wait.
"""
