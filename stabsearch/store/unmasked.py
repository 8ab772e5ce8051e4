"""Take the secrets out of a folder that release 0.2 or earlier wrote."""

import json
from pathlib import Path

from stabsearch.config.masking import secrets_of_plan
from stabsearch.core.secrets import masked, masked_fields, secrets_in_environment
from stabsearch.store.folder import JOURNAL, WORKER_LOG, write_atomically
from stabsearch.store.journal import Journal


def masked_journal(folder: Path) -> Journal:
    """Opens the journal to write to it. The caller must have claimed the folder."""
    journal = Journal(folder, writable=True)
    if journal.is_masked:
        return journal
    known = [*(secrets_of_plan(journal.plan) if journal.plan else ()), *secrets_in_environment()]
    lines = []
    for line in (folder / JOURNAL).read_text(encoding="utf-8").splitlines():
        entry = masked_fields(json.loads(line), known)
        lines.append(json.dumps(entry, separators=(",", ":")) + "\n")
    write_atomically(folder / JOURNAL, "".join(lines))
    if (folder / WORKER_LOG).exists():
        printed = (folder / WORKER_LOG).read_text(encoding="utf-8", errors="replace")
        write_atomically(folder / WORKER_LOG, masked(printed, known))
    journal = Journal(folder, writable=True)
    journal.is_masked = True
    return journal
