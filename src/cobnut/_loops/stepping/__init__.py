"""The adaptive ODE solver: its methods, its error control, and its stops at jumps."""
