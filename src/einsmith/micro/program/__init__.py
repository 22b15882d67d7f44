"""The loop program that every model becomes: its steps, its evaluator and its memory."""
