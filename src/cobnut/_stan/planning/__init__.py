"""Turns the graph into torch: gathers between its operations, and a scan for each of its recurrences."""
