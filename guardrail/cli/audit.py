"""`latentguard audit`."""

import typer

app = typer.Typer(no_args_is_help=True, help="Read, search and verify audit logs.")
