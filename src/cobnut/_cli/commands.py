"""The commands and their options."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from cobnut._cli.model_files import find_model
from cobnut._cli.output import (
    READING_OPTIONS,
    check_output,
    is_first_rank,
    plain_messages,
    prediction_table,
    print_summary,
    say,
    write_table,
)
from cobnut._data.data import Data
from cobnut._data.data_values import brief
from cobnut._density.engines import check_choice
from cobnut._inference.run.sample import sample as sample_model
from cobnut._model.programs import Program
from cobnut._model.running import ModelFunction
from cobnut._prediction.predict import predict as predict_model
from cobnut._results import load
from cobnut._results.fit import sample_shape
from cobnut._results.interrupts import deferring_interrupt
from cobnut._results.io.stan_csv import check_folder
from cobnut._runtime import describe_devices

app = typer.Typer(
    help="Fit Bayesian models with NUTS.", no_args_is_help=True, add_completion=False, rich_markup_mode=None
)

_INTERRUPTED = 130  # What a shell reports after Ctrl-C.

ModelFile = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Stan program, or a Python file: FILE.py[:FUNCTION].")
]
SavedFit = Annotated[Path, typer.Argument(metavar="FIT.nc", help="A saved fit, or the folder of a stored one.")]
Reading = Annotated[str | None, typer.Option(help="How to read a CSV file, as for pandas.read_csv.")]
Rows = Annotated[int | None, typer.Option(help="Rows to leave out of a CSV file.")]
Blanks = Annotated[list[str] | None, typer.Option(help="A word that marks a blank in a CSV file. May be repeated.")]
BadLines = Annotated[
    str | None, typer.Option(help="For ragged rows: error pads short ones, skip also drops long ones.")
]
Names = Annotated[
    list[str] | None, typer.Option(help="A column's name, for a file with no header. Repeat it for each.")
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]
Totals = Annotated[str | None, typer.Option(help="For rows that total other rows: error, drop or keep.")]
DayFirst = Annotated[bool | None, typer.Option("--dayfirst/--monthfirst", help="How to read a date such as 1/2/2024.")]
DateFormat = Annotated[str | None, typer.Option(help="How dates are spelled, as for strftime.")]
TextDates = Annotated[bool, typer.Option("--text-dates", help="Take no label for a date.")]


@app.command()
def sample(
    context: typer.Context,
    model: ModelFile,
    data: Annotated[Path | None, typer.Option(help="A CSV, xlsx, Parquet or Stan JSON file.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the fit to this netCDF file.")] = None,
    chains: int = 4,
    warmup: int = 1000,
    draws: Annotated[int, typer.Option(help="For each chain. With --ess, the least.")] = 1000,
    ess: Annotated[float | None, typer.Option(help="Go on to this effective sample size, and R-hat 1.01.")] = None,
    max_draws: Annotated[int, typer.Option(help="With --ess, the most for each chain.")] = 32_000,
    seed: int | None = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda[:N] or opencl[:N].")] = "auto",
    dtype: Annotated[str, typer.Option(help="float64 or float32.")] = "float64",
    engine: Annotated[str, typer.Option(help="auto, fused or batched.")] = "auto",
    metric: Annotated[str, typer.Option(help="auto, diagonal, dense or low_rank.")] = "auto",
    reparameterize: Annotated[bool, typer.Option(help="Centre hierarchical effects as far as suits the data.")] = True,
    target_accept: float = 0.8,
    max_depth: int = 10,
    init: Annotated[
        list[Path] | None, typer.Option(help="A JSON file of starting values, or one for each chain.")
    ] = None,
    thin: int = 1,
    keep: Annotated[list[str] | None, typer.Option(help="Keep only this variable. May be repeated.")] = None,
    factor: Annotated[list[str] | None, typer.Option(help="Read this column as labels. May be repeated.")] = None,
    one_based: Annotated[list[str] | None, typer.Option(help="This index counts from 1. May be repeated.")] = None,
    zero_based: Annotated[list[str] | None, typer.Option(help="This index counts from 0. May be repeated.")] = None,
    store: Annotated[Path | None, typer.Option(help="Stream draws and checkpoints to this folder.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --store, if it has one.")] = False,
    split: Annotated[str, typer.Option(help="What torchrun's ranks divide: auto, chains or rows.")] = "auto",
    stan_csv: Annotated[Path | None, typer.Option(help="Write CmdStan's CSV files to this folder.")] = None,
    sep: Reading = None,
    decimal: Reading = None,
    thousands: Reading = None,
    encoding: Reading = None,
    skiprows: Rows = None,
    skipfooter: Rows = None,
    na_values: Blanks = None,
    on_bad_lines: BadLines = None,
    names: Names = None,
    sheet_name: Sheet = None,
    totals: Totals = None,
    dayfirst: DayFirst = None,
    date_format: DateFormat = None,
    text_dates: TextDates = False,
) -> None:
    """Fit a model and print a summary of its posterior."""
    with plain_messages():
        check_choice("--dtype", dtype, ("float64", "float32"))
        check_choice("--split", split, ("auto", "chains", "rows"))
        function = find_model(model)
        if output:
            check_output(output, _inputs(function, data))
        if stan_csv:
            check_folder(stan_csv, chains)
        reading = _reading(context)
        fit = sample_model(
            function,
            Data(data, factors=factor or (), one_based=one_based or (), zero_based=zero_based or (), **reading),
            chains=chains,
            warmup=warmup,
            draws=draws,
            ess=ess,
            max_draws=max_draws,
            seed=seed,
            device=device,
            dtype=getattr(torch, dtype),
            engine=engine,
            metric=metric,
            reparameterize=reparameterize,
            target_accept=target_accept,
            max_depth=max_depth,
            init=init or None,
            thin=thin,
            keep=keep or None,
            store=store,
            resume=resume,
            split=split,
        )
        if not is_first_rank():
            return
        _, length = sample_shape(fit)
        # A run that was stopped before its first draw must not replace an earlier fit.
        with deferring_interrupt():
            for path, write in ((output, fit.save), (stan_csv, fit.to_csv)):
                if path and length:
                    write(path)
                    say(f"Saved {path}", err=True)
        print_summary(fit)
    if not fit.complete:
        raise typer.Exit(_INTERRUPTED)


@app.command()
def predict(
    context: typer.Context,
    model: ModelFile,
    fit: SavedFit,
    data: Annotated[Path | None, typer.Option(help="New rows. Default: those that were fitted.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="NAME.csv for the table, or NAME.nc for the draws."),
    ] = None,
    new_levels: Annotated[str, typer.Option(help="For a group that the fit has not seen: error or sample.")] = "error",
    seed: int | None = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda[:N].")] = "auto",
    sep: Reading = None,
    decimal: Reading = None,
    thousands: Reading = None,
    encoding: Reading = None,
    skiprows: Rows = None,
    skipfooter: Rows = None,
    na_values: Blanks = None,
    on_bad_lines: BadLines = None,
    names: Names = None,
    sheet_name: Sheet = None,
    totals: Totals = None,
    dayfirst: DayFirst = None,
    date_format: DateFormat = None,
    text_dates: TextDates = False,
) -> None:
    """Predict the outcomes of new rows, or of the fitted ones, and print a summary."""
    with plain_messages():
        function = find_model(model)
        if output:
            if output.suffix.lower() not in (".nc", ".csv"):
                raise ValueError(f"--output {output} must end in .csv, for the table, or in .nc, for the draws.")
            check_output(output, [*_inputs(function, data), fit])
        reading = _reading(context)
        rows = Data(data, **reading) if data or reading else None
        predictions = predict_model(function, load(fit), rows, new_levels=new_levels, seed=seed, device=device)
        table = prediction_table(predictions)
        if output and output.suffix.lower() == ".csv":
            write_table(table, output)
        elif output:
            predictions.save(output)
        say(table.to_string(float_format="{:.4g}".format))
        for name, labels in predictions.coords.items():
            if name in predictions:
                say(f"{name} counts its labels from 0: {brief(labels)}")
        if output:
            say(f"Saved {output}", err=True)


@app.command()
def plot(
    fit: SavedFit,
    output: Annotated[Path, typer.Option("--output", "-o", help="The image: NAME.png, .svg, .pdf or .jpg.")],
    kind: Annotated[str, typer.Option(help="trace, pair, or predictive (for a file from cobnut predict).")] = "trace",
    var: Annotated[list[str] | None, typer.Option(help="Show only this variable. May be repeated.")] = None,
) -> None:
    """Draw one of ArviZ's plots."""
    from cobnut._cli.plots import KINDS, write_plot

    with plain_messages():
        check_choice("--kind", kind, KINDS)
        check_output(output, [fit])
        notes = write_plot(load(fit), kind, var or [], output)
        say(" ".join([f"Saved {output}.", *notes]) if notes else f"Saved {output}", err=True)


@app.command()
def summary(fit: SavedFit) -> None:
    """Print the summary and the warnings of a saved fit."""
    with plain_messages():
        loaded = load(fit)
        for message in loaded.warnings:
            say(f"Warning: {message}", err=True)
        print_summary(loaded)


@app.command()
def devices() -> None:
    """List the devices that --device accepts."""
    for name, description in describe_devices().items():
        say(f"{name:10}{description}")


def _inputs(function: ModelFunction, data: Path | None) -> list[Path]:
    path = function.line.path if isinstance(function, Program) else inspect.getfile(inspect.unwrap(function))
    return [Path(path), *filter(None, [data])]


def _reading(context: typer.Context) -> dict[str, Any]:
    """The options for `Data` that both commands take."""
    given = {name: context.params[name] for name in (*READING_OPTIONS, "dayfirst")}
    options = {name: value for name, value in given.items() if value not in (None, [], ())}
    if options.get("sep") in ("tab", "\\t"):  # A shell makes a tab hard to type.
        options["sep"] = "\t"
    return options | ({"parse_dates": False} if context.params["text_dates"] else {})
