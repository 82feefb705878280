import json

from dedup.corpus.reading import ReadOptions, ReadSummary, Record, parse_record, read_records


def read(*paths, **settings):
    options, summary = ReadOptions(**settings), ReadSummary()
    records = read_records([str(path) for path in paths], options, summary)
    return [request for record in records for request in parse_record(record, options, summary)], summary


def parse(row, **settings):
    summary = ReadSummary()
    return parse_record(Record("log", 1, json.dumps(row)), ReadOptions(**settings), summary), summary


def only(row, **settings):
    requests, summary = parse(row, **settings)
    assert (len(requests), summary.bad) == (1, [])
    return requests[0]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
