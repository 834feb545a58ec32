"""The public trainers: each prepares its data, picks an objective and hands both to the engine."""
