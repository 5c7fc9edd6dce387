"""`latentguard audit`."""

import typer

from guardrail.audit.events import EVENT
from guardrail.cli import audit_list, audit_report, audit_show, audit_stats, audit_verify
from guardrail.cli.terminal import say_json

app = typer.Typer(no_args_is_help=True, help="Read, search and verify audit logs.")
app.command()(audit_list.tail)
app.command("list")(audit_list.list_requests)
app.command()(audit_stats.stats)
app.command()(audit_show.show)
app.command()(audit_verify.verify)
app.command()(audit_report.report)


@app.command()
def schema() -> None:
    """Print the JSON Schema of an event."""
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "LatentGuard audit event"}
    say_json(header | EVENT.json_schema(), indent=2)
