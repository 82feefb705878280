"""Every change of a nominee's status. Each is one transaction, together with its entries in the audit log."""

import time
from collections.abc import Callable

from dedup import Vocabulary, VocabularyError
from dedup.identity import PUBLIC, SHORTEST_ID
from dedup.outline import Outline
from service.nominations.table import Nominee, NomineeStatus, NomineeTable, NomineeText
from service.tenancy.audit_log import AuditLog, audited


class UnknownNomineeError(VocabularyError):
    """No nominee has that ID, or it has been withdrawn."""


class DecidedError(VocabularyError):
    """A nominee's status does not allow that change."""


class Decisions:
    """The changes that one actor makes. A nominee is named by its ID, or by the start of that."""

    def __init__(self, vocabulary: Vocabulary, actor: str, clock: Callable[[], float] = time.time) -> None:
        self._vocabulary, self._actor, self._clock = vocabulary, actor, clock
        self._table, self._log = NomineeTable(vocabulary.database), AuditLog(vocabulary.database)

    def find(self, wanted: str) -> Nominee:
        if len(wanted) < SHORTEST_ID:
            raise UnknownNomineeError(f"give at least the first {SHORTEST_ID} characters of a nominee's ID")
        found = [
            nominee
            for nominee in self._table.all().values()
            if nominee.id.startswith(wanted) and nominee.is_visible(self._clock())
        ]
        if len(found) != 1:
            raise UnknownNomineeError(f"{'several nominees have' if found else 'no nominee has'} an ID that starts so")
        return found[0]

    def approve(self, wanted: str) -> str:
        """Publish a nominee. One that has published itself is kept from retirement."""
        with self._vocabulary.transaction():
            if (nominee := self.find(wanted)).status == "rejected":
                raise DecidedError(
                    "its text was deleted when it was rejected: undo that, and it can be nominated again"
                )
            if nominee.status != "approved":
                self._publish(nominee, "approve", "approved")
            return nominee.id

    def reject(self, wanted: str) -> str:
        """Delete a nominee's text, and keep only the digests by which it is never nominated again."""
        with self._vocabulary.transaction():
            if (nominee := self.find(wanted)).status in ("approved", "published"):
                raise DecidedError("it is published: undo that instead")
            if nominee.status != "rejected":
                self._change(nominee, "reject", "rejected")
            return nominee.id

    def undo(self, wanted: str) -> str:
        """Take back the last change. What is no longer published is rejected, or it could publish itself again."""
        with self._vocabulary.transaction():
            match (nominee := self.find(wanted)).status:
                case "approved" | "published":
                    self._unpublish(nominee, "undo", "rejected")
                case "retired":
                    self._publish(nominee, "undo", "published")
                case "rejected":
                    self._log.record(self._actor, "undo", nominee.id, PUBLIC)
                    self._table.delete(nominee.id)
                case "pending":
                    raise DecidedError("it is still pending, so there is nothing to undo")
            return nominee.id

    # The server makes the next three, within its own transaction.

    def vouch(self, nominee: Nominee, voucher: str) -> None:
        self._publish(nominee, "vouch", "published", voucher=voucher)

    def retire(self, nominee: Nominee) -> None:
        chunk = self._vocabulary.get(nominee.id)
        text = NomineeText(name=chunk.name, text=chunk.text, outline=chunk.outline, template=chunk.template)
        self._unpublish(nominee, "retire", "retired", text)

    def withdraw(self, nominee: Nominee) -> None:
        """Even its ID leaves the audit log, since that would confirm a guess at the text."""
        self._table.delete(nominee.id)
        self._log.record(self._actor, "withdraw", "erased", PUBLIC)
        self._log.erase_nominee_id(nominee.id)

    def _publish(self, nominee: Nominee, action: str, status: NomineeStatus, **details: str) -> None:
        if nominee.id not in self._vocabulary:
            if (stored := self._table.text(nominee.id)) is None:
                raise DecidedError("its text has not reached this file from the shared state yet: try again")
            outline = Outline.from_json(stored.outline) if stored.outline else None
            with audited(self._vocabulary, self._actor, PUBLIC):
                self._vocabulary.publish(
                    stored.text, stored.name, opening=True, template=stored.template, outline=outline
                )
        self._change(nominee, action, status, **details)

    def _unpublish(self, nominee: Nominee, action: str, status: NomineeStatus, text: NomineeText | None = None) -> None:
        with audited(self._vocabulary, self._actor, PUBLIC):
            self._vocabulary.remove(nominee.id)
        self._change(nominee, action, status, text)

    def _change(
        self, nominee: Nominee, action: str, status: NomineeStatus, text: NomineeText | None = None, /, **details: str
    ) -> None:
        changes = {"status": status, "changed_at": self._clock(), **details}
        self._table.put(nominee.id, nominee.record.model_copy(update=changes), text)
        self._log.record(self._actor, action, nominee.id, PUBLIC)
