"""What stands beside the loop to notice a run going wrong, and to roll it back."""
