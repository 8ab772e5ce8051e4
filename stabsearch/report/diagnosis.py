"""What `stabsearch diagnose` prints."""

import json
from collections.abc import Sequence

from rich.text import Text

from stabsearch.core.summary import Diagnosis
from stabsearch.report.terminal import render_answers
from stabsearch.report.wording import explain


def diagnoses_as_json(diagnoses: Sequence[Diagnosis]) -> str:
    """Under `diagnoses`, as in report.json, with the first one's fields at the top as well."""
    found = [json.loads(each.model_dump_json()) for each in diagnoses]
    return json.dumps({**(found[0] if found else {}), "diagnoses": found}, indent=2)


def diagnoses_as_text(diagnoses: Sequence[Diagnosis]) -> Text:
    text = render_answers(explain(each.model_copy(update={"command": None})) for each in diagnoses)
    text.rstrip()
    return text or Text("There is no failure to explain.")
