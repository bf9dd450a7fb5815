"""Keeps what a model computes across its rows, such as `x.mean()`, at its fitted value when it predicts new rows.

R calls this safe prediction, and patsy calls it a stateful transform. Here the model is ordinary torch code, so what to
keep is found by running it. `fitted_state.py` leads these steps:

1. `shapes.py` runs the model with every fitted row doubled. The axes that grow are those of the rows.
2. `summaries/` runs it on the fitted rows, and saves a `FittedCall` for each call that summarises them.
3. `freezer.py` runs it on the new rows, and gives those calls their fitted results.
4. `row_independence.py` and `outside_torch.py` refuse a model in which a row would still depend on the others.

The words used throughout:

- A *summary* is the result of a call whose operand has a row axis and whose result has none.
- A *pick* takes rows by position, as `x[0]` does.
- A *repeated value* is the same in every row, or in all of a group's, as a dose is. New rows may give another.
- The *context* is the part of the data without rows: the factors' levels, and entries such as a prior's scale.
- An *external* operand is a number or array that comes from Python or NumPy, so the tracer cannot tell its origin.
"""
