"""Gives each expression of a program its type, and refuses what stanc refuses."""
