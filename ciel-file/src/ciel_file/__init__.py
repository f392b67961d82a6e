"""The toolset `file`: read, list, search, write and edit inside a tenant's workspace.

A write goes to a temporary file that is renamed into place. It keeps the permissions, except
set-user-ID and the like, and other hard links keep the old content. Other programs ignore the
writers' lock, so an edit checks for their changes just before the rename, and refuses if there are
any. A write is also refused if it would add a name that differs from another only in case, dashes
or spaces at the ends.

A search does not follow the links that it meets, and a match stays within one line. Lines over 64
KiB are searched in pieces that overlap by 4 KiB, so a longer match across two pieces is missed.
PDFs are searched only if `path` or `glob` names them.
"""

from ciel_file._settings import FileSettings
from ciel_file._tools import file_edit, file_list, file_read, file_search, file_write, toolset

__all__ = [
    "FileSettings",
    "file_edit",
    "file_list",
    "file_read",
    "file_search",
    "file_write",
    "toolset",
]

FileSettings.__module__ = __name__  # Reprs and pickles name the public module.
