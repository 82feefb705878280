"""The key-value table in the vocabulary's file, which holds tenants' modes and the secrets behind their salts."""

from dedup.vocabulary import Database


class GatewayTable:
    """The table `gateway`, from a name to a string."""

    def __init__(self, database: Database) -> None:
        self._run, self._transaction = database.run, database.transaction

    def get(self, name: str, fallback_name: str | None = None) -> str | None:
        """The value under `name`, or else the one under `fallback_name`."""
        rows = dict(self._run("SELECT name, value FROM gateway WHERE name IN (?, ?)", name, fallback_name))
        return rows.get(name, rows.get(fallback_name))

    def follow(self, pointer: str, prefix: str, other_name: str) -> tuple[str | None, str | None, str | None]:
        """In one statement: the value under `pointer`, that under `prefix` plus that value, and that of another row."""
        value = "(SELECT value FROM gateway WHERE name = {})".format
        [row] = self._run(
            f"SELECT {value('?1')}, {value('?2 || ' + value('?1'))}, {value('?3')}", pointer, prefix, other_name
        )
        return row[0], row[1], row[2]

    def under(self, prefix: str) -> dict[str, str]:
        """The values whose names go on after `prefix`, by the rest of the name."""
        rows = self._run("SELECT name, value FROM gateway WHERE name GLOB ? ORDER BY name", prefix + "?*")
        return {name.removeprefix(prefix): value for name, value in rows}

    def set(self, name: str, value: str | None) -> None:
        """None deletes the row."""
        with self._transaction():
            if value is None:
                self._run("DELETE FROM gateway WHERE name = ?", name)
            else:
                self._run("INSERT OR REPLACE INTO gateway VALUES (?, ?)", name, value)

    def setdefault(self, name: str, value: str) -> str:
        """Write the value unless there is one, and return what the row holds: another process may have been first."""
        with self._transaction():
            self._run("INSERT OR IGNORE INTO gateway VALUES (?, ?)", name, value)
            return self.get(name) or value
