"""Generates each output stream's BigQuery schema from its row type: python -m infra.bigquery.schemas"""

import json
import re
from pathlib import Path
from types import NoneType
from typing import Literal, get_args, get_origin, get_type_hints

from afterword.model.rows import STREAMS

_BIGQUERY_TYPES = {str: "STRING", int: "INTEGER", float: "FLOAT", bool: "BOOLEAN", Literal: "STRING"}
_PUBSUB_METADATA_COLUMNS = {
    "subscription_name": "STRING",
    "message_id": "STRING",
    "publish_time": "TIMESTAMP",
    "attributes": "JSON",
}


def generate_schemas():
    """Yield the path and the expected text of each stream's schema file."""
    for stream, row_type in STREAMS.items():
        columns = [
            _build_column("kind", str, f"Always {row_type.__struct_config__.tag}"),
            *_build_columns(row_type),
        ]
        # A dead letter has the input's `message_id` and `publish_time`, which Pub/Sub must not overwrite.
        if not _PUBSUB_METADATA_COLUMNS.keys() & row_type.__struct_fields__:
            columns += [
                {"name": name, "type": column_type, "mode": "NULLABLE", "description": "Added by Pub/Sub"}
                for name, column_type in _PUBSUB_METADATA_COLUMNS.items()
            ]
        lines = ",\n".join(f"  {json.dumps(column)}" for column in columns)
        yield Path(__file__).with_name("tables") / f"{stream}.json", f"[\n{lines}\n]\n"


def _build_columns(struct_type):
    """Return a BigQuery column for each field of `struct_type`."""
    hints = get_type_hints(struct_type, include_extras=True)
    return [
        _build_column(name, hints[name].__origin__, *hints[name].__metadata__)
        for name in struct_type.__struct_fields__
    ]


def _build_column(name, hint, description):
    """Return the BigQuery column for the field `name` of type `hint`.

    No column is REQUIRED, because BigQuery cannot add a required column to an existing table.
    """
    if NoneType in get_args(hint):
        hint = get_args(hint)[0]
    mode = "NULLABLE"
    if get_origin(hint) in (list, tuple):
        mode, hint = "REPEATED", get_args(hint)[0]
    column_type = _BIGQUERY_TYPES.get(get_origin(hint) or hint, "RECORD")
    description = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", description).replace("`", "")
    column = {"name": name, "type": column_type, "mode": mode, "description": description}
    return column | ({"fields": _build_columns(hint)} if column_type == "RECORD" else {})


if __name__ == "__main__":
    for path, text in generate_schemas():
        path.write_text(text)
