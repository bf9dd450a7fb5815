"""The base classes of the families, and the formulas that several share. Start with family.py."""
