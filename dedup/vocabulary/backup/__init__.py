"""Backups of a vocabulary's file, made and restored while servers use it.

A backup is a vocabulary's file itself, in the format version that its source had. Nothing here opens a `Database`,
which would migrate the file, so a backup can cross an upgrade in both directions.
"""

from dedup.vocabulary.backup.checking import Contents
from dedup.vocabulary.backup.files import connect
from dedup.vocabulary.backup.making import back_up, stream_backup
from dedup.vocabulary.backup.restoring import CheckedBackup, checked_backup, restore

__all__ = ["CheckedBackup", "Contents", "back_up", "checked_backup", "connect", "restore", "stream_backup"]
