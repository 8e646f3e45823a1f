"""Testing a model against a contract, and finding where and why it fails."""

from equipact.auditor.discovery import Discovery, discover
from equipact.auditor.report import Report
from equipact.auditor.run import audit, replay
from equipact.auditor.tolerance import Tolerance

__all__ = ["Discovery", "Report", "Tolerance", "audit", "discover", "replay"]
