"""The values that the stages hand to each other. Nothing here needs torch."""
