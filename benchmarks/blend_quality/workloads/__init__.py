"""Prompts, what an operator would have published for them, and how a reply is scored. Each has two splits."""

from functools import partial

from benchmarks.blend_quality.workloads.conversations import conversations
from benchmarks.blend_quality.workloads.passages import passages
from benchmarks.blend_quality.workloads.private_facts import private_facts
from benchmarks.blend_quality.workloads.references import edited_references, far_references, references
from benchmarks.blend_quality.workloads.tool_choice import tool_choice

WORKLOADS = {
    "web-agent": partial(conversations, "web-agent"),
    "coding-agent": partial(conversations, "coding-agent"),
    "xquad": passages,
    "tool-choice": tool_choice,
    "private-facts": private_facts,
    "references": references,
    "far-references": far_references,
    "edited-references": edited_references,
}
