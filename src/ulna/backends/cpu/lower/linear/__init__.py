"""Convolutions and matrix products: their arithmetic, their tiles and their packed weights."""
