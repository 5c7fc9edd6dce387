"""Validators that let the name of a file beside the policy stand for its texts."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator, ValidationInfo

from guardrail.policy.files import is_file, user_path
from guardrail.policy.tables import FILE_KINDS, Row, is_file_name, read_rows

MAX_EXAMPLES = 10_000
MAX_EXAMPLE_CHARACTERS = 10_000


def beside(name: str | Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / user_path(str(name).strip().replace("\\", "/"))


def _file_or_list(
    columns: tuple[str, ...], convert: Callable[[list[Row]], Any], expected: str = "a list"
) -> Callable[..., Any]:
    def read(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str | Path):
            if not is_file_name(str(value)):
                raise ValueError(f"expected {expected}, or the name of {FILE_KINDS}")
            return convert(read_rows(beside(value, info), columns, MAX_EXAMPLES))
        if isinstance(value, list | tuple) and len(value) > MAX_EXAMPLES:
            raise ValueError(f"{len(value):,} texts are more than the limit of {MAX_EXAMPLES:,}; use a sample")
        for item in value if isinstance(value, list) else ():
            if isinstance(item, str) and is_file_name(item) and (" " not in item or is_file(beside(item, info))):
                raise ValueError(f"{item!r} looks like a file; give it without a list, or under a category's name")
        return value

    return read


def _cell(row: Row, *columns: str) -> str:
    """The length is checked here as well as in the schema, because only the row knows its line."""
    text = row.text(*columns)
    if "text" not in row.cells and text.lower() in ("avoid", "prefer"):
        raise ValueError(f"{row.place}: '{text}' looks like a label; start the file with the header row 'text,label'")
    if len(text) > MAX_EXAMPLE_CHARACTERS:
        raise ValueError(f"{row.place}: longer than the limit of {MAX_EXAMPLE_CHARACTERS:,} characters; shorten it")
    return text


def texts_under(*columns: str, unwanted: bool) -> BeforeValidator:
    def convert(rows: list[Row]) -> list[str]:
        for row in rows:
            if "label" in row.cells and row.label() is not unwanted:
                raise ValueError(
                    f"{row.place}: this row is labelled {'harmless' if unwanted else 'unwanted'}, so it doesn't belong "
                    "here; remove it, or name a file with both labels directly under 'examples'"
                )
        return [_cell(row, *columns) for row in rows]

    return BeforeValidator(_file_or_list(columns, convert), json_schema_input_type=str | list[str])


def _pairs(rows: list[Row]) -> list[dict[str, str]]:
    return [{"avoid": _cell(row, "avoid"), "prefer": _cell(row, "prefer")} for row in rows]


def _both_sides(rows: list[Row]) -> dict[str, Any]:
    if "text" not in rows[0].cells:
        return {"pairs": _pairs(rows)}
    if "label" not in rows[0].cells:
        raise ValueError(
            f"{rows[0].place}: there is no 'label' column; add one, or name the file under 'avoid' or 'prefer'"
        )
    sides = {"avoid": True, "prefer": False}
    # Tuples, because only a list written in place is searched for file names.
    return {side: tuple(_cell(row, "text") for row in rows if row.label() is label) for side, label in sides.items()}


read_pairs = _file_or_list(("avoid", "prefer"), _pairs)
read_both_sides = _file_or_list(("text", "avoid", "prefer"), _both_sides, "the keys 'avoid' and 'prefer'")
