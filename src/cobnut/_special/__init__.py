"""Special functions that densities and samplers share."""
