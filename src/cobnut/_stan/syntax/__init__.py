"""From the text of a Stan program to its tree."""
