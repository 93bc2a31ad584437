"""Checked matrix products."""

from surefoot._matmul.functions import check_product, matmul
from surefoot._matmul.job import ProductReport

__all__ = ["ProductReport", "check_product", "matmul"]
