import ast

import pytest

from tests.faults import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_still_fits_the_source(fault):
    source = (ROOT / fault.file).read_text()
    assert source.count(fault.right) == 1
    assert ast.dump(ast.parse(source.replace(fault.right, fault.wrong))) != ast.dump(ast.parse(source))
    file, _, name = fault.tests.partition("::")
    assert f"def {name}" in (ROOT / file).read_text()
