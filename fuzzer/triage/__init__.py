"""Reads a campaign for a person: findings, ranked and explained."""
