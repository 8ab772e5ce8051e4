"""Open a folder to add to it. One in format 1 is first rewritten, and loses its secrets."""

import json
from pathlib import Path

from stabsearch.config.masking import secrets_of_plan
from stabsearch.core.secrets import masked, masked_fields, secrets_in_environment
from stabsearch.store.folder import JOURNAL, WORKER_LOG, write_atomically
from stabsearch.store.format_1 import added_attributes, migrated_record
from stabsearch.store.journal import FORMAT, Journal


def upgraded_journal(folder: Path) -> Journal:
    """The caller must have claimed the folder. A kill leaves it whole, in either format."""
    journal = Journal(folder, writable=True)
    if journal.format == FORMAT:
        return journal
    secrets = [*(secrets_of_plan(journal.plan) if journal.plan else ()), *secrets_in_environment()]
    if (folder / WORKER_LOG).exists():
        printed = (folder / WORKER_LOG).read_text(encoding="utf-8", errors="replace")
        write_atomically(folder / WORKER_LOG, masked(printed, secrets))
    stored = (folder / JOURNAL).read_text(encoding="utf-8")
    entries = [json.loads(line) for line in stored.splitlines()]
    for attribute in (entry.get("user_attr", {}) for entry in entries):
        if "record" in attribute:
            attribute["record"] = migrated_record(attribute["record"])
    of_format = next(entry for entry in entries if "format" in entry.get("user_attr", {}))
    added = added_attributes(journal.study.user_attrs, journal.next_trial) | {"format": FORMAT}
    entries += [of_format | {"user_attr": {name: value}} for name, value in added.items()]
    lines = (json.dumps(masked_fields(entry, secrets), separators=(",", ":")) for entry in entries)
    write_atomically(folder / JOURNAL, "\n".join(lines) + "\n")
    return Journal(folder, writable=True)
