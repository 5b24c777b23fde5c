"""Inspection jobs: what to count, how to grade each instance, and what to conclude about a sample."""

from d2agri.jobs.base import Job
from d2agri.jobs.build import JOBS, deserialize_job, format_job_settings, load_job

__all__ = ["JOBS", "Job", "deserialize_job", "format_job_settings", "load_job"]
