"""Testing a model against a contract, and finding where and why it fails.

Start at `pipeline.audit`. Its stages are the folders runner, verdicts, search, claims and
diagnosis, and then `assemble`.
"""

from equipact.auditor.discovery import Discovery, discover
from equipact.auditor.pipeline import audit
from equipact.auditor.replay import replay
from equipact.auditor.report.report import Report
from equipact.auditor.verdicts.tolerance import Tolerance

__all__ = ["Discovery", "Report", "Tolerance", "audit", "discover", "replay"]
