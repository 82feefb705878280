"""Whether a command's change to accounts has left the file. Only a running sidecar sends it."""

import time

from service.sharing.tables import MEMBERS, TABLES, Run, is_shared

PROMISED_SECONDS = 2
_POLL_SECONDS = 0.02


def accounts_were_sent(run: Run) -> bool | None:
    """Waits for as long as a change may take. None if the file has never been shared."""
    if not is_shared(run):
        return None
    deadline, after_accounts = time.monotonic() + PROMISED_SECONDS, list(TABLES).index(MEMBERS.name)
    while run("SELECT 1 FROM shared_rows WHERE NOT sent AND urgency < ? LIMIT 1", after_accounts):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
