"""Reads request logs: `read_records` splits files in one process, and `parse_record` can run in many."""

from dedup.corpus.reading.parsing import parse_record
from dedup.corpus.reading.records import LoggedRequest, ReadOptions, Record
from dedup.corpus.reading.sources import read_records
from dedup.corpus.reading.summary import BadRecord, ReadSummary

__all__ = ["BadRecord", "LoggedRequest", "ReadOptions", "ReadSummary", "Record", "parse_record", "read_records"]
