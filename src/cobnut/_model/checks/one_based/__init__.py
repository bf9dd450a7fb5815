"""Checks on where indices count from: Stan's JSON may count from 1, and a model may subtract a 1 that is not there."""
