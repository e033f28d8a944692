"""The release, for a copy that runs without being installed."""

VERSION = "0.1.0"
