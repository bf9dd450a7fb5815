"""`Model`, `Data`, `Layout`, and `Density`, which hands a model to the compiler."""
