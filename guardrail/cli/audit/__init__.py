"""`latentguard audit`."""

import typer

from guardrail.audit.events import EVENT
from guardrail.cli.audit import listing, report, show, stats, verify
from guardrail.cli.terminal import say_json

app = typer.Typer(no_args_is_help=True, help="Read, search and verify audit logs.")
app.command()(listing.tail)
app.command("list")(listing.list_requests)
app.command()(stats.stats)
app.command()(show.show)
app.command()(verify.verify)
app.command()(report.report)


@app.command()
def schema() -> None:
    """Print the JSON Schema of an event."""
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "LatentGuard audit event"}
    say_json(header | EVENT.json_schema(), indent=2)
