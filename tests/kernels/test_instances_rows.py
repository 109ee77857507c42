"""Runs every instance that is no GEMM against float64 or the documented formula, as the `check` command does."""

import pytest
from instance_support import instances, is_first_gemm, serves_an_operator

from gemmsmith._tools.check.cases import check_instance

pytestmark = pytest.mark.gpu


@instances(lambda each: not (serves_an_operator(each) or is_first_gemm(each)))
def test_instance_gives_the_answer(instance):
    check_instance(instance)
