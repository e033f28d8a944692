"""A campaign as one web page."""
