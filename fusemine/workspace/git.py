"""What git knows: who is deciding, and which branch's library a workspace holds."""

from __future__ import annotations

import getpass
import os
import subprocess

from fusemine.workspace.workspace import Workspace

NO_BRANCH = ""


def user() -> str:
    """As git knows them, or else the system."""
    if name := os.environ.get("GIT_AUTHOR_NAME") or _answer("config", "user.name"):
        return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"


def branch_of(workspace: Workspace) -> str:
    """`NO_BRANCH` unless git tracks the workspace. Otherwise every branch has the same library."""
    there = ("-C", str(workspace.root))
    if not _answer(*there, "ls-files", "--", "workspace.json", workspace.library.name):
        return NO_BRANCH
    return _answer(*there, "symbolic-ref", "--quiet", "--short", "HEAD") or "(detached)"


def _answer(*words: str) -> str:
    try:
        asked = subprocess.run(["git", *words], capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return asked.stdout.strip()
