"""Plants one fault at a time in a copy of the source, and shows that the tests catch each."""

import argparse
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ISOLATION, MACHINE = "tests/gpu/engine/test_isolation.py", "tests/gpu/engine/test_state_machine.py"
TIERS, PREEMPTION = "tests/gpu/tiers/test_tiers.py", "tests/gpu/scheduler/test_preemption.py"
WORLDS = "tests/service/test_non_interference.py"
REPRODUCIBILITY = "tests/gpu/engine/test_reproducibility.py"
BITS = f"{REPRODUCIBILITY}::test_at_other_thread_counts"
RUNS = f"{REPRODUCIBILITY}::test_a_thousand_runs_of_one_sampled_request_under_random_load_give_one_result"


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = [
    Fault(
        "the tenant dropped from the KV look-up",
        "gpu/kvcache/block_store.py",
        "self._tenants.setdefault(tenant, ",
        "self._tenants.setdefault('', ",
        WORLDS,
    ),
    Fault(
        "the tenant dropped from the planner's history",
        "dedup/per_tenant.py",
        "self._tenants.setdefault(tenant, ",
        "self._tenants.setdefault('', ",
        WORLDS,
    ),
    Fault(
        "the scope dropped from the vocabulary look-up",
        "dedup/planning/catalog.py",
        "self.for_scopes(scopes_of(tenant, listing.groups), ",
        "self.for_scopes(listing.chunks, ",
        WORLDS,
    ),
    Fault(
        "the tenant dropped from the reply cache",
        "service/embedded/generation.py",
        "self._replies.get(tenant, job.key)",
        "next(filter(None, (self._replies.get(name, job.key) for name in self._replies._tenants)), None)",
        "tests/service/apis/test_reply_cache.py",
    ),
    Fault(
        "the salt dropped from the KV look-up",
        "gpu/scheduler/jobs.py",
        "own = self._store.private(prompt.tenant, prompt.salt)",
        "own = self._store.private(prompt.tenant)",
        "tests/gpu/engine/test_tenants.py",
    ),
    Fault(
        "usage that shows whether a chunk was resident",
        "gpu/scheduler/jobs.py",
        "        self._builds = {}\n",
        "        self._builds, self._rebuilt = {}, sum(build.computed for build in self._builds.values())\n",
        "tests/gpu/engine/test_blend.py",
    ),
    Fault(
        "eviction that ignores reserves",
        "gpu/kvcache/eviction.py",
        "tree.quota.size - tree.quota.reserved if",
        "tree.quota.size if",
        WORLDS,
    ),
    Fault(
        "a slot off by one",
        "gpu/scheduler/jobs.py",
        "build.slots[positions - part.start + part.source]",
        "build.slots[positions - part.start + part.source - 1]",
        "tests/gpu/engine/test_blend.py",
    ),
    Fault(
        "the wrong depth of the tree returned",
        "gpu/kvcache/tree.py",
        "(node.slots[:length] for node, length in self._walk(tokens))])",
        "(node.slots for node, length in self._walk(tokens))])[: len(tokens)]",
        MACHINE,
    ),
    Fault(
        "a block kept before it is written",
        "gpu/scheduler/building.py",
        "            yield build.work\n",
        "            self._store.pool.written[block_table] = True\n"
        "            tree.insert(build.tokens, block_table)\n"
        "            yield build.work\n",
        "tests/gpu/scheduler/test_scheduling.py",
    ),
    Fault(
        "a shared chunk taken from a live request",
        "gpu/scheduler/jobs.py",
        "        self._keep(self._computed, is_first=False)\n",
        "        store, row, values = self._store, self._store.pool.physical, self._context.runner.kv.views()[1]\n"
        "        for start, stop, chunk, source, is_opening in self.layout.borrowed:\n"
        "            built = store.published(chunk.scope, not is_opening).lookup(chunk.built_tokens())\n"
        "            values[:, row[built[source:]]] = values[:, row[kv.slots[start:stop]]]\n"
        "        self._keep(self._computed, is_first=False)\n",
        ISOLATION,
    ),
    Fault(
        "blended KV on an exact path",
        "gpu/scheduler/jobs.py",
        "own.blended.insert(",
        "own.exact.insert(",
        MACHINE,
    ),
    Fault(
        "a cord's tokens taken on trust",
        "gpu/inputs.py",
        "if prompt.bytes_at(segment.start, segment.stop) != chunk.bytes_at(segment.offset, end):",
        "if False:",
        ISOLATION,
    ),
    Fault(
        "an erased tenant's running request kept",
        "gpu/kvcache/block_store.py",
        "lease.may_keep &= lease.tenant != tenant",
        "pass",
        MACHINE,
    ),
    Fault(
        "slots not returned after a failure",
        "gpu/scheduler/queues.py",
        "entry.lease.release()",
        "isinstance(outcome, Exception) or entry.lease.release()",
        MACHINE,
    ),
    Fault(
        "blended KV computed again after a preemption",
        "gpu/scheduler/jobs.py",
        "Source.COMPUTE if start < layout.exact else Source.SWAP",
        "Source.COMPUTE",
        PREEMPTION,
    ),
    Fault(
        "a dropped slot taken back though it was reused",
        "gpu/scheduler/request_kv.py",
        "positions[self._pool.generation[self._dropped[positions]] == self._generations[positions]]",
        "positions[self._pool.written[self._dropped[positions]]]",
        MACHINE,
    ),
    Fault(
        "a block table that misses a merge",
        "gpu/kvcache/pool.py",
        "self.relocations += bool(self.holds[slots].any())",
        "pass",
        "tests/gpu/attention/test_decode_step.py",
    ),
    Fault(
        "one request's failure shared by its pass",
        "gpu/scheduler/executor.py",
        "self._run_alone(piece)\n",
        "piece.error = error\n",
        MACHINE,
    ),
    Fault(
        "a merge that compares no bytes",
        "gpu/merging.py",
        "if self._kv.same_bytes(pool.physical[page.slots], physical_slots):",
        "if True:",
        "tests/gpu/kvcache/test_merging.py",
    ),
    Fault(
        "one random stream for all requests",
        "gpu/sampling/params.py",
        "np.random.default_rng(params.seed)",
        "np.random.seed(params.seed) or np.random",
        RUNS,
    ),
    Fault(
        "a matmul that sums a lone row in another order",
        "gpu/kernels/cpu/matmul.py",
        "for k in range(x.shape[1]):",
        "for k in range(x.shape[1]) if len(tile) > 1 else range(x.shape[1] - 1, -1, -1):",
        BITS,
    ),
    Fault(
        "torch's fused activation",
        "gpu/model/activations.py",
        "return _gated(x, -x)",
        "return torch.nn.functional.silu(x)",
        "tests/gpu/model/test_activations.py",
    ),
    Fault("a page found without its owner", "gpu/tiers/pages.py", "scope=owner.scope, kind", "scope='', kind", TIERS),
    Fault(
        "private blocks on disk unasked",
        "gpu/tiers/storage.py",
        "(self._private_on_disk or not owner.is_private)",
        "True",
        TIERS,
    ),
    Fault(
        "erasure that stops at the pool",
        "gpu/engine/core.py",
        "storage.forget(tenant)\n",
        "pass\n",
        TIERS,
    ),
    Fault(
        "a file read without its checksum",
        "gpu/tiers/files.py",
        "if checksum != _checksum(_about(fingerprint, page), kv):",
        "if False:",
        "tests/gpu/tiers/test_disk.py",
    ),
    Fault(
        "prefetch that does not give way",
        "gpu/prefetch/prefetcher.py",
        "if self._is_wanted():",
        "if False:",
        "tests/gpu/prefetch/test_prefetch.py",
    ),
    Fault(
        "any tenant can vouch for a nominee",
        "service/nominations/nominator.py",
        "if each.tenant in self._settings.reference_tenants]",
        "if each.tenant]",
        "tests/service/nominations/test_deciding.py",
    ),
    Fault(
        "a nominee is rendered with one tenant's template variables",
        "dedup/nominations/sample.py",
        "{template.fingerprint} {self._variables!a}",
        "{template.fingerprint}",
        "tests/service/nominations/test_finding.py::test_what_only_two_have_sent_is_in_no_nominee",
    ),
]


def run_tests(folder, tests):
    """In a process of its own: pytest's exit status, and the first test that failed."""
    os.chdir(folder)
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]  # They must come from the folder.
    with tempfile.TemporaryFile("w+") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        status = pytest.main(["-q", "-x", "--tb=no", "-p", "no:cacheprovider", "--basetemp", ".tmp", tests])
        sys.stdout.flush()
        output.seek(0)
        failed = re.search(r"^(?:FAILED|ERROR) (.+?)(?: - .*)?$", output.read(), re.MULTILINE)
    return status, failed and failed[1]


def catcher_of(processes, fault):
    """The first test that fails with the fault, if it passes without."""
    with tempfile.TemporaryDirectory() as folder:
        # The copy keeps __pycache__, where the compiled CPU kernels are.
        copy = shutil.copytree(ROOT, Path(folder, "source"), ignore=shutil.ignore_patterns(".*", "build"))
        source = (copy / fault.file).read_text()
        (copy / fault.file).write_text(source.replace(fault.right, fault.wrong))
        status, failed = processes.submit(run_tests, copy, fault.tests).result()
        if status != pytest.ExitCode.TESTS_FAILED:
            return None
        shutil.copy2(ROOT / fault.file, copy / fault.file)
        return None if processes.submit(run_tests, copy, failed).result()[0] else failed


def main(all_faults, preload):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the faults whose names match it")
    faults = [fault for fault in all_faults if re.search(parser.parse_args().pattern, fault.name)]
    os.environ.update(OMP_NUM_THREADS="1", GOMP_SPINCOUNT="10000", TRITON_INTERPRET="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)  # Importing is most of a short run's time.
    missed = 0
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as processes, ThreadPoolExecutor(2) as threads:
        for fault, catcher in zip(faults, threads.map(partial(catcher_of, processes), faults), strict=True):
            missed += not catcher
            print(f"{fault.name}: {f'caught by {catcher}' if catcher else 'NOT CAUGHT'}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} caught")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main(FAULTS, ["numba", "transformers.models.llama.modeling_llama"])
