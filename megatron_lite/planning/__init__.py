"""What a run will cost: parameters, arithmetic, memory and traffic."""
