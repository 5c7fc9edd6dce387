"""`latentguard eval`: measures a guard."""

import typer

app = typer.Typer(help="Measure a guard.")
