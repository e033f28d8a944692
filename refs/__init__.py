"""The mathematics: float formats, op declarations and float64 references."""
