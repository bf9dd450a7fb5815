"""Adaptation of the step size and the metric, by each chain and pooled over chains."""
