"""Two-player, turn-based, zero-sum games: whose move a step was, opponents, and outcomes."""
