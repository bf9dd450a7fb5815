"""Constructors of arrays and buffers, which the lowerings are written with."""
