"""Warnings and errors as a command's user should see them."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import typer

from ..errors import OWN_ERRORS, on_command_line, printable


@contextlib.contextmanager
def briefly(*, lists: bool = False) -> Iterator[None]:
    """Show warnings and errors as a line each or, with `lists`, a line for each problem.

    DECLEARN_TORCHDATA_DEBUG=1 keeps tracebacks.
    """
    said = set()

    def laid_out(lines: list[str]) -> str:
        marks = ("\n" if lists and line[:2] == "- " else " " for line in lines)
        return "".join(mark + printable(line) for mark, line in zip(marks, lines, strict=True))[1:]

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if (line := f"Warning: {laid_out(str(message).splitlines())}") not in said:
            said.add(line)
            typer.echo(line, err=True)

    token = on_command_line.set(True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            yield
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None
    except typer.Exit:
        raise
    except Exception as error:
        if os.environ.get("DECLEARN_TORCHDATA_DEBUG"):
            raise
        kind = "" if isinstance(error, OWN_ERRORS) else f"{type(error).__name__}: "
        lines = [*str(error).splitlines(), *getattr(error, "__notes__", ())]
        if isinstance(error, MemoryError):  # which often has no message
            kind = "This computer ran out of memory. Use less data, or a computer with more. "
        typer.echo(f"Error: {kind}{laid_out(lines)}".rstrip(": "), err=True)
        raise typer.Exit(1) from None
    finally:
        on_command_line.reset(token)
