"""The files that hold a fit: netCDF, CmdStan's CSV, and the folder of a store."""
